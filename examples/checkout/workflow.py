"""Reserve, charge, wait for approval, cool off and ship. Any failure undoes what was done."""

import logging

from celery import shared_task

from celery_sagas import Abort, CallFailed, Flow, Message, workflow

log = logging.getLogger(__name__)


@shared_task
def reserve(order: str) -> None:
    log.warning("Reserved %s", order)


@shared_task
def release(order: str) -> None:
    log.warning("Released %s", order)


@shared_task
def charge(order: str) -> None:
    log.warning("Charged %s", order)


@shared_task
def refund(order: str) -> None:
    log.warning("Refunded %s", order)


@shared_task
def ship(order: str) -> str:
    return f"parcel-{order}"


class Placed(Message):
    order: str


class Approved(Message):
    order: str


@workflow(key="order", receives=[Approved])
async def checkout(flow: Flow, placed: Placed) -> str:
    try:
        await flow.call(reserve.s(placed.order), undo=release.si(placed.order))
        await flow.call(charge.s(placed.order), undo=refund.si(placed.order))
        if await flow.receive(Approved, timeout=2 * 86_400, name="approval") is None:
            raise Abort("nobody approved")
        await flow.sleep(3600, name="cooling off")
        return await flow.call(ship.s(placed.order), returns=str)
    except CallFailed as failure:
        raise Abort(str(failure)) from failure
