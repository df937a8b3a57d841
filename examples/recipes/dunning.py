"""Retry a failed payment after 1, 3 and 7 days, and then suspend the account."""

from datetime import timedelta

from celery import shared_task

from celery_sagas import Flow, Message, workflow


class PaymentFailed(Message):
    invoice: str


class PaidByHand(Message):
    invoice: str


class Suspend(Message):
    invoice: str


@shared_task
def retry_card(invoice: str) -> bool:
    """A declined card is an expected answer, so it is a result and not an exception."""
    print(f"Charging the card for {invoice}")
    return False


@workflow(key="invoice", receives=[PaidByHand])
async def dunning(flow: Flow, failed: PaymentFailed) -> None:
    for days in (1, 3, 7):
        if await flow.receive(PaidByHand, timeout=timedelta(days=days), name="next try"):
            return
        if await flow.call(retry_card.s(failed.invoice), returns=bool):
            return
    if not await flow.receive(PaidByHand, timeout=timedelta(days=1), name="last chance"):
        flow.publish(Suspend(invoice=failed.invoice))
