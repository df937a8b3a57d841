"""The demo's workflow. Its steps are ordinary Celery tasks, which say in the log what they do."""

import os
import time
from datetime import timedelta
from typing import Any

from celery import shared_task

from celery_sagas import Abort, Flow, Message, workflow

# A worker with this variable never finishes a charge, so that it can be killed during one.
STALL_VARIABLE = "CELERY_SAGAS_DEMO_STALL"


class CheckedOut(Message):
    order: str


class Approved(Message):
    order: str


def _task(name: str) -> Any:
    def run(self: Any, order: str) -> None:
        print(f"Task {name}({order}) runs, with the id ...{self.request.id[-6:]}.")
        while name == "charge" and STALL_VARIABLE in os.environ:
            time.sleep(1)

    return shared_task(name=name, bind=True)(run)


reserve, release, charge, refund, ship = map(
    _task, ("reserve", "release", "charge", "refund", "ship")
)


@workflow(key="order", receives=[Approved])
async def checkout(flow: Flow, cart: CheckedOut) -> None:
    await flow.call(reserve.s(cart.order), undo=release.si(cart.order))
    await flow.call(charge.s(cart.order), undo=refund.si(cart.order))
    if await flow.receive(Approved, timeout=timedelta(days=2), name="approval") is None:
        raise Abort("nobody approved")
    await flow.call(ship.s(cart.order))
