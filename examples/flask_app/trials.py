from datetime import timedelta

from celery import shared_task
from flask import current_app
from sqlalchemy import String
from sqlalchemy.orm import Mapped, mapped_column

from celery_sagas import Context, Message, Saga, handles, on_not_found, on_timeout, starts
from examples.flask_app.extensions import db


class Account(db.Model):
    id: Mapped[int] = mapped_column(primary_key=True)
    email: Mapped[str] = mapped_column(String(254), unique=True)
    plan: Mapped[str] = mapped_column(String(20), default="trial")


class SignedUp(Message):
    account_id: int


class Subscribed(Message):
    account_id: int


class TrialOver(Message):
    pass


@shared_task
def say_goodbye(account_id: int) -> None:
    current_app.logger.warning("The trial of %s is over", db.session.get(Account, account_id).email)


class Trial(Saga, key="account_id"):
    account_id: int

    @starts
    def signed_up(self, message: SignedUp, ctx: Context) -> None:
        ctx.request_timeout(TrialOver(), delay=timedelta(days=14))

    @handles
    def subscribed(self, message: Subscribed, ctx: Context) -> None:
        # There is no commit here: db.session commits with the message.
        db.session.get(Account, self.account_id).plan = "paid"
        ctx.complete()

    @on_timeout
    def over(self, timeout: TrialOver, ctx: Context) -> None:
        db.session.get(Account, self.account_id).plan = "ended"
        ctx.enqueue(say_goodbye.s(self.account_id))
        ctx.complete()

    @on_not_found
    def came_back(cls, message: Subscribed, ctx: Context) -> None:
        db.session.get(Account, message.account_id).plan = "paid"
