"""The saga that random scripts are run against.

Scripts act at half past a minute, timeouts are due on the minute and retries at a quarter past.
That keeps out the orderings about which the engine promises nothing.
"""

from datetime import datetime, timedelta, timezone
from typing import ClassVar

from celery_sagas import Context, Message, Saga, Unrecoverable, handles, on_timeout, starts

EPOCH = datetime(2030, 1, 1, tzinfo=timezone.utc)
NAMES = ("a", "b")
RETRY_DELAY = 105_000
SETTINGS = {"sagas_immediate_retries": 1, "sagas_retry_delays": [105], "sagas_early_wait": 86_400}


def instant(milliseconds):
    return EPOCH + timedelta(milliseconds=milliseconds)


def milliseconds_of(moment):
    return (moment - EPOCH) // timedelta(milliseconds=1)


def due_time(now, minutes, name):
    return (now // 60_000 + minutes) * 60_000 + NAMES.index(name)


class Open(Message):
    key: str


class Add(Message):
    key: str
    amount: int
    fails_before_minute: int


class Label(Message):
    key: str
    label: str


class Pay(Message):
    """An ``Add`` that finds its account by a label. A label starts with its account's key."""

    label: str
    amount: int
    fails_before_minute: int

    @property
    def key(self):
        return self.label[0]


class Arm(Message):
    key: str
    name: str
    minutes: int
    broken: bool


class Disarm(Message):
    key: str
    name: str


class Close(Message):
    key: str


class Alarm(Message):
    broken: bool


class Statement(Message):
    text: str


class Account(Saga, key="key", lookups=("label",), ordered=False):
    # In which order it took its amounts is promised only if it is ordered.
    shows_order: ClassVar[bool] = False

    key: str
    total: int = 0
    label: str | None = None

    @starts
    def open(self, message: Open, ctx: Context) -> None:
        pass

    @handles
    def add(self, message: Add, ctx: Context) -> None:
        self._take(message, ctx)

    @handles(by="label", key="label")
    def pay(self, message: Pay, ctx: Context) -> None:
        self._take(message, ctx)

    @handles(if_missing="ignore")
    def relabel(self, message: Label, ctx: Context) -> None:
        self.label = message.label

    def _take(self, message, ctx):
        self.total += message.amount
        making = f" making {self.total}" if self.shows_order else ""
        ctx.publish(Statement(text=f"{self.key} got {message.amount}{making}"))
        if milliseconds_of(ctx.now) // 60_000 < message.fails_before_minute:
            raise OSError("not yet")

    @handles(if_missing="ignore")
    def arm(self, message: Arm, ctx: Context) -> None:
        due = due_time(milliseconds_of(ctx.now), message.minutes, message.name)
        ctx.request_timeout(Alarm(broken=message.broken), at=instant(due), name=message.name)

    @handles(if_missing="ignore")
    def disarm(self, message: Disarm, ctx: Context) -> None:
        ctx.cancel_timeout(name=message.name)

    @handles(if_missing="ignore")
    def close(self, message: Close, ctx: Context) -> None:
        ctx.complete()

    @on_timeout
    def alarm(self, timeout: Alarm, ctx: Context) -> None:
        minute = milliseconds_of(ctx.now) // 60_000
        ctx.publish(Statement(text=f"{self.key} {ctx.timeout.name} {self.total} at {minute}"))
        if timeout.broken:
            raise Unrecoverable("broken")


class OrderedAccount(Account, ordered=True):
    shows_order: ClassVar[bool] = True
