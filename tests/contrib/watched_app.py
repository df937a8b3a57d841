"""Handlers that fail in several ways. In a worker, Sentry writes its events to a journal."""

import logging
import os

from celery import signature

from celery_sagas import Flow, Message, Saga, Unrecoverable, on_timeout, starts, workflow
from tests.tasks.work import Journal

SENTRY_VARIABLE = "SENTRY_JOURNAL"


class Pay(Message):
    order: str
    fails: int = 0


class Due(Message):
    pass


class Shrug(Message):
    pass


attempts = {}


def charge_card(order, fails):
    attempts[order] = attempts.get(order, 0) + 1
    if attempts[order] <= fails:
        raise ZeroDivisionError(f"no rate for {order}")


class Payment(Saga, key="order"):
    order: str

    @starts
    def pay(self, message: Pay, ctx):
        if SENTRY_VARIABLE in os.environ:
            import sentry_sdk

            sentry_sdk.set_tag(f"seen.{self.order}", "yes")
        logging.getLogger("shop").info("charging %s", self.order)
        charge_card(self.order, message.fails)
        if self.order == "late":
            ctx.request_timeout(Due(), delay=0)

    @on_timeout
    def due(self, timeout: Due, ctx):
        raise Unrecoverable("too late")


def shrug(message: Shrug, ctx):
    import sentry_sdk

    sentry_sdk.capture_message("shrugged")


def double(number):
    return 2 * number


@workflow
async def quadruple(flow: Flow, number: int) -> int:
    number = await flow.call(signature("double", [number]))
    return await flow.call(signature("double", [number]), inline=True)


def register(sagas):
    sagas.app.task(name="double", shared=False)(double)
    sagas.register(Payment, quadruple)
    sagas.handler(shrug)
    if SENTRY_VARIABLE in os.environ:
        start_sentry(Journal(os.environ[SENTRY_VARIABLE]))


def start_sentry(journal):
    import sentry_sdk
    from sentry_sdk.integrations.logging import LoggingIntegration

    class InMemory(sentry_sdk.Transport):
        def capture_envelope(self, envelope):
            if event := envelope.get_event():
                journal.add("event", event=event)

    # Version 2 makes an event of each ERROR line unasked. Version 3 has to be asked.
    logs = LoggingIntegration(event_level=logging.ERROR)
    sentry_sdk.init(dsn="http://key@127.0.0.1/1", transport=InMemory, integrations=[logs])
