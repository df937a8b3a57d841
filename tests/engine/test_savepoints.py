"""What a handler does inside a savepoint shares that savepoint's fate."""

from contextlib import contextmanager, suppress
from functools import partial

import pytest
import sqlalchemy as sa

from celery_sagas import signals
from celery_sagas.store.engines import create_engine
from tests.engine.parts import Close, Note, Open, Rang, Ring, collector, diary, fails
from tests.support.driven import Driven

pytestmark = pytest.mark.every_database

OUT = Rang(key="", text="out")


def task(e):
    return e.app.signature("errand")


def other_timeout(e):
    return e.timeouts.list(key="other")[0]


EFFECTS = {
    "send": lambda e, ctx: ctx.send(OUT),
    "publish": lambda e, ctx: ctx.publish(OUT),
    "reply": lambda e, ctx: ctx.reply(OUT),
    "enqueue": lambda e, ctx: ctx.enqueue(task(e)),
    "call": lambda e, ctx: ctx.call(task(e), undo=task(e), timeout=500),
    "request": lambda e, ctx: ctx.request_timeout(Ring(), delay=500),
    "reschedule": lambda e, ctx: ctx.reschedule_timeout(name="named", delay=500),
    "cancel": lambda e, ctx: ctx.cancel_timeout(name="named"),
    "complete": lambda e, ctx: ctx.complete(),
    "abort": lambda e, ctx: ctx.abort(then=OUT),
    "sagas.send": lambda e, ctx: e.sagas.send(OUT, message_id="once"),
    "sagas.schedule": lambda e, ctx: e.schedule(task(e), delay=500, key="new"),
    "sagas.unschedule": lambda e, ctx: e.unschedule("old"),
    "sagas.timeouts": lambda e, ctx: e.timeouts.cancel(other_timeout(e)),
    "sagas.failed": lambda e, ctx: e.failed.discard("parked"),
}


@contextmanager
def nested(ctx, keep):
    with suppress(KeyError), ctx.session.begin_nested():
        yield
        if not keep:
            raise KeyError


@contextmanager
def in_sql(ctx, keep):
    ctx.session.execute(sa.text("savepoint mine"))
    yield
    ctx.session.execute(sa.text(f"{'release' if keep else 'rollback to'} savepoint mine"))


def arm(saga, message, ctx):
    ctx.request_timeout(Ring(), delay=1000, name="named")


def outcome(endpoint, act):
    """All that can be seen after a handler has done `act`, between two batch mates."""
    (got, collect), changes = collector(Rang), []

    def on_note(saga, message, ctx):
        if message.text == "act":
            act(e, ctx)

    def refuse(message: Close, ctx):
        raise ValueError

    def hear(change, **_):
        changes.append(change.event)

    cls = diary(on_open=arm, on_note=on_note)
    e = endpoint(cls, collect, refuse, retry_delays=[], report_timeouts=True)
    e.run(Open(), Open(key="other"), Open(key="mate"))
    e.run(Close(), message_id="parked")
    e.schedule(task(e), delay=1000, key="old")
    signals.timeout_changed.connect(hear, sender=e.sagas)
    e.batch(Note(key="mate"), Note(text="act"), Note(key="mate"))
    e.run()
    assert e.state(cls, "mate").seen == ["open", "note", "note"]
    tables = "messages", "tasks", "calls", "events", "receipts"
    return {
        "state": (state := e.state(cls, "k")) and state.seen,
        "got": got,
        "signals": changes,
        "published": [row.type for row in e.publisher.published],
        "timeouts": sorted((each.key, each.version) for each in e.timeouts.list()),
        "counts": sorted((row.key, row.pending_timeouts) for row in e.rows("sagas")),
        "rows": [len(e.rows(name)) for name in tables],
    }


@pytest.fixture(scope="module")
def pooled(url):
    """Like `endpoint`, on one engine: connecting and compiling would take most of the time."""
    engine = create_engine(url)
    yield partial(Driven, engine)
    engine.dispose()


@pytest.fixture(scope="module")
def undone(pooled):
    return outcome(pooled, lambda e, ctx: None)


@pytest.mark.slow
@pytest.mark.parametrize("name", EFFECTS)
def test_an_effect_is_kept_or_undone_with_its_savepoint_and_can_be_made_again(pooled, undone, name):
    def within(savepoint, keep):
        def act(e, ctx):
            with savepoint(ctx, keep):
                EFFECTS[name](e, ctx)

        return outcome(pooled, act)

    done = outcome(pooled, EFFECTS[name])
    assert done != undone
    assert within(nested, keep=True) == done
    assert within(nested, keep=False) == within(in_sql, keep=False) == undone

    def twice(e, ctx):
        with nested(ctx, keep=False), nested(ctx, keep=True):
            EFFECTS[name](e, ctx)
        EFFECTS[name](e, ctx)

    assert outcome(pooled, twice) == done


@pytest.mark.parametrize("url", ["postgresql"], indirect=True)
def test_a_saga_whose_lock_went_with_a_savepoint_is_read_again(endpoint):
    def on_note(saga, message, ctx):
        timeout = other_timeout(e)
        with nested(ctx, keep=False):
            e.timeouts.reschedule(timeout, delay=1)
        rival.run(Note(key="other", text="meanwhile"))
        rival.timeouts.reschedule(timeout, delay=2000)
        versions.append(e.timeouts.reschedule(timeout, delay=3000).version)

    versions, cls = [], diary(on_open=arm, on_note=on_note)
    e = endpoint(cls)
    e.run(Open(), Open(key="other"))
    rival = endpoint(diary(), endpoint=e.endpoint)
    rival.now = e.now
    e.run(Note())
    assert (versions, e.state(cls, "other").seen) == ([3], ["open", "meanwhile"])


def test_middleware_that_rolls_a_handler_back_leaves_its_saga_as_it_was(endpoint):
    def on_note(saga, message, ctx):
        ctx.send(Rang(key="", text=message.text))

    cls, (got, collect) = diary(on_note=on_note), collector(Rang)
    e = endpoint(cls, collect)

    @e.sagas.middleware
    def dry_run(message, ctx, call_next):
        with nested(ctx, keep=message != Note(text="dry")):
            call_next()

    e.batch(Open(), Note(text="a"), Note(text="dry"), Note(text="b"))
    e.run()
    assert e.state(cls, "k").seen == ["open", "a", "b"]
    assert ([each.text for each in got], e.failed.list()) == (["a", "b"], [])


def test_a_retry_does_not_inherit_what_the_failed_attempt_kept_in_a_savepoint(endpoint):
    fail, (got, collect) = fails(1), collector(Rang)

    def on_note(saga, message, ctx):
        with nested(ctx, keep=True):
            ctx.send(OUT)
        fail()

    endpoint(diary(on_note=on_note), collect).run(Open(), Note())
    assert (fail.calls, got) == (2, [OUT])
