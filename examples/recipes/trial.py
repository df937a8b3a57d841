"""A 14-day trial with a reminder at 09:00 in the customer's zone. It converts if it has a card."""

from datetime import time, timedelta

from celery_sagas import Context, Message, Saga, handles, local_time, on_timeout, starts


class TrialStarted(Message):
    account: str
    zone: str


class CardAdded(Message):
    account: str


class Remind(Message):
    pass


class Expire(Message):
    pass


class CardNeeded(Message):
    account: str


class TrialEnded(Message):
    account: str
    converted: bool


class Trial(Saga, key="account"):
    account: str
    has_card: bool = False

    @starts(if_completed="ignore")
    def started(self, message: TrialStarted, ctx: Context) -> None:
        if ctx.is_new:
            morning = local_time(ctx.now, zone=message.zone, days=11, at=time(9))
            ctx.request_timeout(Remind(), at=morning, name="reminder")
            ctx.request_timeout(Expire(), delay=timedelta(days=14), name="end")

    @handles
    def card_added(self, message: CardAdded, ctx: Context) -> None:
        self.has_card = True
        ctx.cancel_timeout(name="reminder")

    @on_timeout
    def remind(self, timeout: Remind, ctx: Context) -> None:
        ctx.publish(CardNeeded(account=self.account))

    @on_timeout
    def expire(self, timeout: Expire, ctx: Context) -> None:
        ctx.publish(TrialEnded(account=self.account, converted=self.has_card))
        ctx.complete()
