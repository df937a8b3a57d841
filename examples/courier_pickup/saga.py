"""If no courier collects a parcel within 5 hours, escalate and tell the customer."""

from datetime import timedelta

from celery_sagas import Context, Message, Saga, handles, on_timeout, starts

PICKUP_WINDOW = timedelta(hours=5)


class PickupRequested(Message):
    parcel: str
    customer: str


class ParcelPickedUp(Message):
    parcel: str


class PickupDeadline(Message):
    pass


class EscalatePickup(Message):
    parcel: str


class NotifyCustomer(Message):
    parcel: str
    customer: str


class CourierPickup(Saga, key="parcel"):
    parcel: str
    customer: str = ""
    escalated: bool = False

    @starts
    def requested(self, message: PickupRequested, ctx: Context) -> None:
        self.customer = message.customer
        if ctx.is_new:  # Asking again gives the courier no more time.
            ctx.request_timeout(PickupDeadline(), delay=PICKUP_WINDOW)

    @handles
    def picked_up(self, message: ParcelPickedUp, ctx: Context) -> None:
        ctx.complete()

    @on_timeout
    def missed(self, timeout: PickupDeadline, ctx: Context) -> None:
        self.escalated = True  # The saga stays open until the parcel is collected.
        ctx.send(EscalatePickup(parcel=self.parcel))
        ctx.send(NotifyCustomer(parcel=self.parcel, customer=self.customer))
