"""A saga that does whatever its messages say, for tests that are about the engine."""

from concurrent.futures import ThreadPoolExecutor

from celery_sagas import Message, Saga, handles, on_timeout, starts
from celery_sagas.testing.waiting import wait_until


class Open(Message):
    key: str = "k"
    after: float | None = None


class Note(Message):
    key: str = "k"
    text: str = "note"


class Close(Message):
    key: str = "k"


class Ring(Message):
    text: str = "ring"


class Rang(Message):
    key: str
    text: str


def diary(on_open=None, on_note=None, on_ring=None, name="Diary"):
    """Each hook is called as `hook(saga, message, ctx)` after the saga has noted the message."""

    class Diary(Saga, key="key", name=name):
        key: str
        seen: list[str] = []

        @starts
        def opened(self, message: Open, ctx):
            self.seen.append("open")
            if message.after is not None:
                ctx.request_timeout(Ring(), delay=message.after)
            if on_open:
                on_open(self, message, ctx)

        @handles
        def noted(self, message: Note, ctx):
            self.seen.append(message.text)
            if on_note:
                on_note(self, message, ctx)

        @handles
        def closed(self, message: Close, ctx):
            ctx.complete()

        @on_timeout
        def rang(self, timeout: Ring, ctx):
            self.seen.append(timeout.text)
            if on_ring:
                on_ring(self, timeout, ctx)

    return Diary


def collector(cls):
    """A list, and a plain handler that adds each message of the class to it."""
    got = []

    def collect(message: cls, ctx):
        got.append(message)

    return got, collect


def fails(times=float("inf"), error=RuntimeError):
    """A hook that raises that many times. Its `calls` counts every call."""

    def hook(*_):
        hook.calls += 1
        if hook.calls <= times:
            raise error("planned")

    hook.calls = 0
    return hook


def work_together(workers):
    """Run each endpoint in a thread until no message is left, for as long as any get handled."""

    def work(worker):
        def count_after_a_step():
            worker.sagas._parts.loop.step()
            return len(worker.rows("messages"))

        while left := count_after_a_step():
            wait_until(lambda left=left: count_after_a_step() < left, "a message to be handled")

    with ThreadPoolExecutor(len(workers)) as pool:
        list(pool.map(work, workers))
