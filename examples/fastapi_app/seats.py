from datetime import datetime, timedelta

from sqlalchemy import String, delete, update
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column

from celery_sagas import Context, Message, Saga, handles, on_timeout, starts


class Base(DeclarativeBase):
    pass


class Booking(Base):
    __tablename__ = "booking"

    seat: Mapped[str] = mapped_column(String(10), primary_key=True)
    paid: Mapped[bool] = mapped_column(default=False)


class SeatHeld(Message):
    seat: str


class SeatPaid(Message):
    seat: str


class HoldOver(Message):
    pass


class SeatHold(Saga, key="seat"):
    seat: str
    until: datetime | None = None

    @starts
    def held(self, message: SeatHeld, ctx: Context) -> None:
        self.until = ctx.now + timedelta(minutes=10)
        ctx.request_timeout(HoldOver(), at=self.until)

    # Handlers are synchronous. They share the web process's models, through ctx.session.
    @handles
    def paid(self, message: SeatPaid, ctx: Context) -> None:
        ctx.session.execute(update(Booking).filter_by(seat=self.seat).values(paid=True))
        ctx.complete()

    @on_timeout
    def over(self, timeout: HoldOver, ctx: Context) -> None:
        ctx.session.execute(delete(Booking).filter_by(seat=self.seat))
        ctx.complete()
