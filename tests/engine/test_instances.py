"""The journal, and pausing, editing, ending and erasing a saga."""

import json

import pytest
import sqlalchemy as sa
from celery import signature

from celery_sagas import (
    BrokerUnavailable,
    ChangeRejected,
    InvalidArgument,
    NotFound,
    Rejected,
    Unrecoverable,
)
from celery_sagas.admin.operations.status import read_status
from celery_sagas.api.times import UTC, duration
from celery_sagas.broker import inbox
from celery_sagas.engine import writes
from celery_sagas.events import statements as stored_events
from celery_sagas.store.tables import metadata
from tests.engine.parts import Close, Note, Open, Rang, Ring, collector, diary, fails
from tests.support.driven import Driven

WHO = {"actor": "ann", "reason": "ticket 7"}


def events(e, cls, key="k"):
    return [(each.event, each.type) for each in e.instances.journal(cls, key)]


@pytest.mark.parametrize("mode", ["events", "full"])
def test_the_journal_tells_a_sagas_story(endpoint, mode):
    def note(saga, message, ctx):
        fail()
        ctx.enqueue(signature("mail")), ctx.publish(Rang(key="k", text="x"))

    fail = fails(1)
    e = endpoint(cls := diary(on_note=note), journal=mode)
    e.run(Note(text="secret")), e.run(Open(after=60))
    e.timeouts.trigger(e.timeouts.list()[0], **WHO)
    e.run(), e.run(Close()), e.run(Note())
    entries = e.instances.journal(cls, "k")
    assert events(e, cls) == [
        *[("held", "Note"), ("started", "Open"), ("failed", "Note"), ("handled", "Note")],
        *[
            ("rescheduled", "Ring"),
            ("triggered", "Ring"),
            ("completed", "Close"),
            ("late", "Note"),
        ],
    ]
    _, started, failed, handled, moved, *_ = entries
    assert [each["effect"] for each in started.effects + handled.effects] == [
        *["timeout requested", "enqueued", "published to nobody"]
    ]
    assert (moved.actor, moved.reason, failed.attempt) == ("ann", "ticket 7", 1)
    if mode == "full":
        assert (json.loads(handled.body)["text"], handled.changes) == (
            "secret",
            {"seen": ["open", "secret"]},
        )
        assert failed.error == "RuntimeError: planned"
    else:
        assert "secret" not in repr(e.rows("events")) and failed.error == "RuntimeError"
    assert e.instances.journal(cls, "k", after=started, limit=2) == entries[2:4]
    assert e.instances.journal("Diary", "k", before=entries[5], limit=2) == entries[3:5]


def test_a_failed_message_is_linked_to_its_saga_and_so_is_what_was_done_about_it(endpoint):
    got, collect = collector(Note)
    e = endpoint(cls := diary(on_note=fails(1, Unrecoverable)), collect)
    e.run(Open(), Note())
    [entry] = e.failed.list()
    assert (entry.saga_type, entry.key) == ("Diary", "k")
    e.failed.retry(entry, actor="ann"), e.run()
    assert [event for event, _ in events(e, cls)] == ["started", "parked", "retried", "handled"]
    assert len(got) == 1


@pytest.mark.every_database
@pytest.mark.parametrize("action", ["retry", "discard"])
def test_an_actor_too_long_to_record_is_refused_and_the_message_stays_failed(endpoint, action):
    e = endpoint(diary(on_note=fails(1, Unrecoverable)))
    e.run(Open(), Note())
    [entry] = e.failed.list()
    with pytest.raises(InvalidArgument, match="actor"):
        getattr(e.failed, action)(entry, actor="a" * 300)
    assert e.failed.list() == [entry]


def test_an_event_that_nobody_received_leaves_a_trace(endpoint):
    e = endpoint()
    e.publish(Note()), e.run()
    assert events(e, "", "Note") == [("unreceived", "Note")]


def test_only_an_ended_sagas_journal_is_pruned_and_after_its_own_retention(endpoint):
    class Brief(diary(), retention=60, journal="full"):
        pass

    e = endpoint(cls := diary(), Brief, retention=1000)
    e.run(Open(key="live"), Open(after=5000), Close())
    e.advance(61), e.dispatcher.prune()
    assert (events(e, Brief), e.instances.get(Brief, "k"), len(events(e, cls))) == ([], None, 2)
    e.advance(1000), e.dispatcher.prune()
    assert {row.key for row in e.rows("events") + e.rows("sagas")} == {"live"}


@pytest.mark.every_database
def test_a_live_sagas_journal_keeps_its_latest_entries(endpoint, monkeypatch):
    monkeypatch.setattr(writes, "_TRIM_EVERY", 10)
    monkeypatch.setattr(stored_events, "_OLDEST_KEPT", stored_events._OLDEST_KEPT.offset(14))
    e = endpoint(cls := diary())
    e.run(Open(), *[Note()] * 28)
    e.run(Close(key="other")), e.run(Note())
    assert events(e, cls) == [("handled", "Note")] * 15


@pytest.mark.every_database
@pytest.mark.parametrize("shift", [False, True])
def test_a_paused_saga_keeps_its_messages_and_timeouts_in_order(endpoint, shift):
    got, collect = collector(Note)
    e = endpoint(cls := diary(), collect, early_wait=10)
    e.run(Open(after=100))
    assert e.instances.pause(cls, "k", **WHO).status == "paused"
    e.run(Note(text="a")), e.advance(200), e.run(Note(text="b")), e.advance(4000)
    assert (e.state(cls, "k").seen, len(got), e.failed.list()) == (["open"], 2, [])
    assert [each.key for each in e.instances.list(status="paused")] == ["k"]
    status = read_status(e.runtime, duration(60), None, UTC)
    assert (status.problems, status.overdue_timeouts) == ([], 0)
    assert [each.overdue for each in e.timeouts.list()] == [False] and not e.timeouts.list(
        overdue=True
    )
    e.instances.resume(cls, "k", shift_timeouts=shift), e.advance(2)
    assert e.state(cls, "k").seen[1:] == (["a", "b"] if shift else ["a", "ring", "b"])
    e.advance(100)
    assert (e.state(cls, "k").seen.count("ring"), len(got), e.rows("messages")) == (1, 2, [])


def calling(saga, message, ctx):
    ctx.call(signature("charge", [message.key]), undo=signature("refund"))


@pytest.mark.every_database
@pytest.mark.parametrize(("act", "tasks"), [("abort", 2), ("terminate", 1)])
def test_ending_a_paused_saga_with_its_undos_or_without(endpoint, act, tasks):
    def answer():
        inbox.accept_result(e.runtime, e.publisher.published[-1].meta.report_to, 1, "1")
        e.run()

    e = endpoint(cls := diary(on_open=calling))
    e.run(Open(after=60)), e.instances.pause(cls, "k"), answer(), e.run(Note())
    getattr(e.instances, act)(cls, "k", **WHO), e.run(), answer()
    ending = {"abort": "aborted", "terminate": "terminated"}[act]
    assert (e.instances.get(cls, "k").status, len(e.publisher.published)) == (ending, tasks)
    assert [each.key for each in e.instances.list(saga=cls, status=ending)] == ["k"]
    assert e.instances.list(status="completed") == e.timeouts.list() == e.rows("calls") == []
    assert "ann" in [each.actor for each in e.instances.journal(cls, "k")]
    with pytest.raises(ChangeRejected, match=f"is {ending}"):
        e.instances.pause(cls, "k")


def test_an_edit_is_validated_and_applies_to_the_version_that_was_seen(endpoint):
    e = endpoint(cls := diary(), journal="full")
    e.run(Open())
    seen = e.instances.pause(cls, "k")
    e.run(Note())
    edited = e.instances.edit(cls, "k", state={"seen": ["x"]}, expected_version=seen.version, **WHO)
    assert edited.state.seen == e.state(cls, "k").seen == ["x"]
    assert e.instances.journal(cls, "k")[-1].changes == {"seen": ["x"]}
    with pytest.raises(ChangeRejected, match="VersionMismatch"):
        e.instances.edit(cls, "k", state=seen.state, expected_version=seen.version)
    for state, advice in (({"seen": 1}, "seen"), ({"sen": []}, '"seen"'), (b'{"key": "j"}', "key")):
        with pytest.raises(InvalidArgument, match=advice):
            e.instances.edit(cls, "k", state=state)
    with pytest.raises(NotFound, match='Did you mean "Diary"'):
        e.instances.edit("Dairy", "k", state={})


@pytest.mark.every_database
def test_a_change_goes_with_the_callers_transaction(endpoint):
    e = endpoint(cls := diary())
    e.run(Open())
    with e.engine.connect() as connection:
        e.instances.terminate(cls, "k", session=connection)
        connection.rollback()
    assert (e.instances.get(cls, "k").status, len(events(e, cls))) == ("live", 1)


@pytest.mark.every_database
def test_erasing_leaves_the_marker_in_no_table(endpoint):
    def note(saga, message, ctx):
        text = message.text
        if "fails" in text:
            raise Unrecoverable(text)
        (
            ctx.request_timeout(Ring(text=text), delay=3),
            ctx.request_timeout(Ring(text=text), delay=900),
        )
        ctx.call(signature("a", [text]), undo=signature("b", [text]), timeout=900)
        (
            ctx.call(signature("a", [text]), limit="one"),
            ctx.enqueue(signature("c", [text]), limit="one"),
        )
        ctx.enqueue(signature("d", [text], countdown=900))
        (
            ctx.send(Rang(key="other", text=text), delay=900),
            ctx.send(Note(text=text), to="far", delay=900),
        )

    def holders(marker):
        return {
            t
            for t in (n.removeprefix("celery_sagas_") for n in metadata.tables)
            if marker in repr(e.rows(t))
        }

    class Indexed(diary(on_note=note), lookups="seen"):
        pass

    settings = {"journal": "full", "report_timeouts": True, "error_queue": "errors"}
    e = endpoint(Indexed, limits={"one": {"concurrency": 1}}, **settings)
    e.publisher.connect = fails(error=BrokerUnavailable)
    for key, marker in (("k", "MARKER"), ("j", "OTHER")):
        e.run(Open(key=key), Note(key=key, text=marker), Note(key=key, text=f"{marker} fails"))
        e.send(Note(key=key, text=marker), delay=900), e.send(Note(key=key, text=marker))
    everywhere = holders("OTHER")
    assert everywhere >= {
        "sagas",
        "messages",
        "timeouts",
        "events",
        "calls",
        "tasks",
        "lookups",
    }
    assert e.instances.erase(Indexed, "k", **WHO).status == "terminated"
    assert (holders("MARKER"), holders("OTHER")) == (set(), everywhere)
    assert [(each.event, each.actor) for each in e.instances.journal(Indexed, "k")] == [
        ("erased", "ann")
    ]


@pytest.mark.parametrize("url", ["mysql"], indirect=True)
def test_the_journal_takes_text_that_the_connection_cannot_carry(url):
    def picky(saga, message, ctx):
        if len(saga.seen) > 2:
            raise Rejected(message.text)

    narrow = sa.make_url(url).update_query_dict({"charset": "utf8mb3"})
    e = Driven(narrow, cls := diary(on_note=picky), journal="full")
    e.run(Open(), *[Note(text="\N{PILE OF POO}")] * 2)
    _, handled, rejected = e.instances.journal(cls, "k")
    assert handled.changes["seen"][1] == rejected.reason == "\N{PILE OF POO}"
    e.close()
