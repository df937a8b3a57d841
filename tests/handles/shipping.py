"""A workflow that workers find through ``sagas_modules``, and tasks to put around it."""

from pathlib import Path

from celery import current_app, shared_task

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
