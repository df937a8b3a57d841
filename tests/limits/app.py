from typing import Any

from celery_sagas import Message, Saga, starts


class Data(Message):
    key: str = "k"
    anything: Any = None
    numbers: list[int] = []


class Grow(Message):
    key: str
    size: int = 0
    depth: int = 0


def nested(depth):
    value = 0
    for _ in range(depth):
        value = [value]
    return value


class Hoard(Saga, key="key"):
    key: str
    anything: Any = None

    @starts
    def keep(self, message: Data, ctx):
        self.anything = message.anything

    @starts
    def grow(self, message: Grow, ctx):
        self.anything = "x" * message.size or nested(message.depth)
