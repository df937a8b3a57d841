"""A workflow that workers find through ``sagas_modules``, and tasks to put around it."""

import itertools
from pathlib import Path

from celery import current_app, shared_task, signals
from kombu.exceptions import OperationalError

from celery_sagas import Flow, Message, Unrecoverable, workflow
from tests.tasks.work import Journal


class Go(Message):
    order: str
    needs: str | None = None


@workflow(key="order", receives=[Go], attempts=1)
async def ship(flow: Flow, order: str) -> str:
    await flow.step(check, (await flow.receive(Go)).needs)
    return f"shipped {order}"


@workflow
async def tick(flow: Flow, label: str) -> str:
    return label


@workflow
async def weigh(flow: Flow, label: str) -> str:
    return await flow.call(note.s("weighed", label=label), limit="scales")


@signals.worker_init.connect
def refuse_some_messages(sender, **_):
    """The broker is down for the first tries at a task whose label ends in "refused"."""
    send, tries = sender.app.amqp.send_task_message, itertools.count()

    def send_unless_down(producer, name, message, **options):
        if message.body[1].get("label", "").endswith("refused") and next(tries) < 2:
            raise OperationalError("The broker is down.")
        return send(producer, name, message, **options)

    sender.app.amqp.send_task_message = send_unless_down


def check(ctx, path):
    if path and not Path(path).exists():
        raise Unrecoverable("The van has broken down.")


@shared_task(name="shipping.note")
def note(value, label):
    Journal(current_app.conf.journal).add(label, value=value)
    return value


@shared_task(name="shipping.alarm")
def alarm(request, error, traceback, label):
    Journal(current_app.conf.journal).add(label, value=str(error))
