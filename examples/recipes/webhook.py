"""A payment provider's webhook knows only its own id, and may come twice or too early."""

from celery import shared_task

from celery_sagas import Context, Message, Saga, Sagas, TaskSucceeded, handles, starts


class CollectPayment(Message):
    order: str


class ChargeSettled(Message):
    charge: str


class OrderPaid(Message):
    order: str


@shared_task
def create_charge(order: str) -> str:
    return f"ch_{order}"


class Payment(Saga, key="order", lookups=["charge"]):
    order: str
    charge: str | None = None

    @starts
    def collect(self, message: CollectPayment, ctx: Context) -> None:
        if ctx.is_new:
            ctx.call(create_charge.s(self.order), on_success=self.created)

    def created(self, outcome: TaskSucceeded[str], ctx: Context) -> None:
        self.charge = outcome.result

    @handles(by="charge")
    def settled(self, message: ChargeSettled, ctx: Context) -> None:
        ctx.publish(OrderPaid(order=self.order))
        ctx.complete()


def on_webhook(sagas: Sagas, event: dict[str, str]) -> None:
    """Call this from your view, once it has checked the provider's signature."""
    sagas.send(ChargeSettled(charge=event["charge"]), message_id=event["id"])
