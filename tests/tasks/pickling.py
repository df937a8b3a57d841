"""A saga whose tasks use pickle, and that checks what it and they are given."""

from dataclasses import dataclass
from typing import Any

from celery_sagas import Message, Saga, TaskSucceeded, starts


@dataclass
class Parcel:
    grams: int


class Weigh(Message):
    id: str


def register(sagas, app):
    @app.task(name="weigh", serializer="pickle", shared=False)
    def weigh(parcels):
        return {number: (parcel.grams, {b"\xff"}) for number, parcel in parcels.items()}

    @app.task(name="forget", serializer="pickle", shared=False)
    def forget(weights):
        sagas.send(Weigh(id=repr(weights)))

    @sagas.register
    class Weighing(Saga, key="id"):
        id: str

        @starts
        def begin(self, message: Weigh, ctx):
            if self.id == "first":
                ctx.call(weigh.s({1: Parcel(3)}), on_success=self.weighed, undo=forget.s())

        def weighed(self, outcome: TaskSucceeded[Any], ctx):
            ctx.abort(then=Weigh(id=f"saga {outcome.result!r}"))
