"""An endpoint with troubles that the billing one lacks: failing tasks and shared messages."""

from datetime import datetime

from celery import signature
from pydantic import BaseModel

from celery_sagas import (
    Context,
    Message,
    Saga,
    TaskFailed,
    Unrecoverable,
    handles,
    on_timeout,
    starts,
)


class Address(BaseModel):
    street: str
    floor: int = 0


class Packed(Message):
    parcel: str
    due: datetime


class Insured(Message):
    parcel: str


class Scanned(Message):
    parcel: str


class Weighed(Message):
    parcel: str
    grams: int


class Labelled(Message):
    parcel: str
    on_failure: str | None = None


class Delivered(Message):
    parcel: str


class Chase(Message):
    to: Address


class Parcel(Saga, key="parcel"):
    parcel: str
    chased: list[str] = []
    grams: list[int] = []
    failures: list[TaskFailed] = []

    @starts
    def packed(self, message: Packed, ctx: Context) -> None:
        ctx.request_timeout(Chase(to=Address(street="Mill Lane")), at=message.due)

    @handles
    def scanned(self, message: Scanned, ctx: Context) -> None:
        pass

    @handles
    def weighed(self, message: Weighed, ctx: Context) -> None:
        if message.grams < 0:
            raise Unrecoverable(f"The scales read {message.grams} g for {self.parcel}")
        if message.grams == 0:
            raise Unrecoverable("The depot is closed") from OSError("The scales are off")
        self.grams.append(message.grams)

    @handles
    def labelled(self, message: Labelled, ctx: Context) -> None:
        ctx.call(signature("print_label"), on_failure=message.on_failure)

    @handles
    def delivered(self, message: Delivered, ctx: Context) -> None:
        ctx.complete()

    def give_up(self, failure: TaskFailed, ctx: Context) -> None:
        ctx.abort()

    def remember(self, failure: TaskFailed, ctx: Context) -> None:
        self.failures.append(failure)

    @on_timeout
    def chase(self, timeout: Chase, ctx: Context) -> None:
        self.chased.append(timeout.to.street)


class Cover(Saga, key="parcel"):
    parcel: str

    @starts
    def insured(self, message: Insured, ctx: Context) -> None:
        pass

    @handles
    def scanned(self, message: Scanned, ctx: Context) -> None:
        pass


def register(sagas):
    sagas.register(Parcel)
    sagas.register(Cover)

    @sagas.app.task(name="print_label", shared=False)
    def print_label():
        raise ConnectionError("No route to postgresql://app:" + "hunter" + "2@db/labels")
