"""A saga that makes whatever calls a test gives it, and notes their outcomes."""

from typing import Any

from celery import signature

from celery_sagas import Message, Saga, TaskFailed, TaskSucceeded, handles, starts


class Begin(Message):
    key: str = "k"


class Do(Message):
    key: str = "k"
    what: str


def task(name, *args, **options):
    return signature(name, args, **options)


def caller(begin, name="Caller", **actions):
    """`begin(saga, ctx)` makes the first calls. `Do(what=)` aborts, completes or runs an action."""

    class Caller(Saga, key="key", name=name):
        key: str
        ids: list[str] = []
        told: list[Any] = []

        @starts
        def begun(self, message: Begin, ctx):
            begin(self, ctx)

        @handles
        def do(self, message: Do, ctx):
            act = actions.get(message.what)
            act(self, ctx) if act else getattr(ctx, message.what)()

        def call(self, ctx, target, **options):
            self.ids.append(
                ctx.call(target, **{"on_success": "ok", "on_failure": "bad", **options})
            )

        def ok(self, outcome: TaskSucceeded[Any], ctx):
            self.told.append(outcome.result)

        def bad(self, outcome: TaskFailed, ctx):
            self.told.append(f"failed: {outcome.error}")

    return Caller


def calling(*targets, **options):
    return caller(lambda saga, ctx: [saga.call(ctx, each, **options) for each in targets])


def names(harness):
    return [each.name for each in harness.tasks]


def status(harness, cls, key="k"):
    return harness.instances.get(cls, key).status
