import threading

import pytest
import sqlalchemy as sa

from celery_sagas import Message, NotFound, Unrecoverable
from celery_sagas.engine import crash
from celery_sagas.engine.rows import Address
from celery_sagas.store.faults import fault_of
from tests.engine.parts import Close, Note, Open, Rang, collector, diary, fails
from tests.support import wait_until

pytestmark = pytest.mark.every_database

on_servers = pytest.mark.parametrize("url", ["postgresql", "mysql"], indirect=True)


@pytest.mark.parametrize(("immediate", "delays"), [(0, []), (2, [10, 20, 30]), (1, [5])])
def test_a_failing_handler_runs_every_round_then_fails_whole(endpoint, immediate, delays):
    runs, (delivered, collect) = [], collector(Rang)

    def explode(message: Note, ctx):
        runs.append(ctx.now)
        ctx.send(Rang(key="", text=""))
        raise RuntimeError("odd \x00\ud800 text")

    e = endpoint(
        explode, collect, immediate_retries=immediate, retry_delays=delays, error_queue="e"
    )
    sent = e.run(Note(text="x"), headers={"tenant": "a"})
    for delay in delays:
        before = len(runs)
        e.advance(delay - 0.001)
        assert len(runs) == before
        e.advance(0.001)
    [entry] = e.failed.list()
    assert len(runs) == entry.attempts == (immediate + 1) * (len(delays) + 1)
    assert (entry.id, entry.headers, entry.body) == (
        sent,
        {"tenant": "a"},
        b'{"key":"k","text":"x"}',
    )
    assert "odd \x00\ud800 text" in entry.error and "in explode" in entry.error
    assert delivered == []
    [copy] = e.publisher.published
    assert (copy.destination, copy.body, copy.headers["tenant"]) == ("e", entry.body, "a")


def test_unrecoverable_and_undecodable_messages_skip_the_retries(endpoint):
    class Note2(Message, name="Note"):
        text: int

    e = endpoint(diary(on_open=fails(error=Unrecoverable)))
    e.run(Open(), Note2(text=5), Close(key="unharmed"))
    assert [(each.type, each.attempts) for each in e.failed.list()] == [("Open", 1), ("Note", 1)]
    assert "text: Input should be a valid string" in e.failed.list()[1].error


def test_a_message_that_old_workers_lack_waits_for_new_code_or_is_parked(endpoint):
    old = endpoint(retry_delays=[10, 10])
    old.run(Note(text="first"))
    got, collect = collector(Note)
    new = endpoint(collect, endpoint=old.endpoint)
    new.advance(11)
    assert got == [Note(text="first")]
    old.run(Note())
    old.advance(10)
    old.advance(10)
    [entry] = old.failed.list()
    assert entry.attempts == 3 and 'Nothing in this worker handles "Note"' in entry.error


def test_failed_messages_are_paged_retried_with_fresh_attempts_edited_and_discarded(endpoint):
    cls = diary(on_note=fails(7))
    e = endpoint(cls, immediate_retries=1, retry_delays=[])
    e.run(Open())
    one, two, three = (e.run(Note(text=text)) for text in "abc")
    assert [each.id for each in e.failed.list(after=e.failed.list(limit=1)[0])] == [two, three]
    e.failed.retry(one.upper())
    e.failed.retry(two, body=b'{"text": "edited"}')
    e.failed.discard(three)
    e.run()
    assert sorted(e.state(cls, "k").seen) == ["a", "edited", "open"]
    assert e.rows("messages") == [] and e.failed.get(one) is None
    with pytest.raises(NotFound, match=one):
        e.failed.retry(one)


@pytest.mark.parametrize("way", ["cancel", "move", "complete", "retry", "discard", "edit"])
def test_a_failed_timeout_stays_listed_until_something_is_done_about_it(endpoint, way):
    cls = diary(on_ring=fails(1, Unrecoverable))
    e = endpoint(cls)
    e.run(Open(after=0))
    [timeout], [entry] = e.timeouts.list(failed=True), e.failed.list()
    assert timeout.failed and e.timeouts.list(failed=False) == []
    {
        "cancel": lambda: e.timeouts.cancel(timeout),
        "move": lambda: e.timeouts.trigger(timeout),
        "complete": lambda: e.send(Close(), Open()),
        "retry": lambda: e.failed.retry(entry.id),
        "discard": lambda: e.failed.discard(entry.id),
        "edit": lambda: e.failed.retry(entry.id, body=b'{"text": "edited"}'),
    }[way]()
    e.run()
    assert e.timeouts.list() == e.rows("messages") == []
    fired = {"move": ["ring"], "retry": ["ring"], "edit": ["edited"]}.get(way, [])
    assert e.state(cls, "k").seen == ["open", *fired]


def writer(ledger, then=None):
    def write(message: Note, ctx):
        ctx.session.execute(sa.text(f"INSERT INTO {ledger} VALUES (:text)"), {"text": message.text})
        if then and message.text == "bad":
            then(ctx)

    return write


def swallow_a_duplicate(ledger):
    def then(ctx):
        with pytest.raises(sa.exc.IntegrityError):
            ctx.session.execute(sa.text(f"INSERT INTO {ledger} VALUES ('bad')"))
        if ctx.session.bind.dialect.name != "postgresql":
            raise RuntimeError("Only PostgreSQL ends a transaction for this.")

    return then


@pytest.mark.parametrize("way", ["raise", "commit", "rollback", "connection", "swallow"])
def test_a_bad_handler_is_charged_alone_and_its_neighbours_commit_once(endpoint, ledger, way):
    then = {
        "raise": fails(),
        "commit": lambda ctx: ctx.session.commit(),
        "rollback": lambda ctx: ctx.session.rollback(),
        "connection": lambda ctx: ctx.session.connection().commit(),
        "swallow": swallow_a_duplicate(ledger),
    }[way]
    e = endpoint(writer(ledger, then), immediate_retries=0, retry_delays=[])
    e.batch(*(Note(text=text) for text in ["a", "b", "bad", "c"]))
    e.run()
    assert sorted(e.sql(f"SELECT entry FROM {ledger}")) == ["a", "b", "c"]
    assert [(b"bad" in each.body, each.attempts) for each in e.failed.list()] == [(True, 1)]


def test_a_savepoint_lets_a_handler_survive_a_failed_statement(endpoint, ledger):
    def tolerate(ctx):
        with pytest.raises(sa.exc.IntegrityError), ctx.session.begin_nested():
            ctx.session.execute(sa.text(f"INSERT INTO {ledger} VALUES ('bad')"))

    e = endpoint(writer(ledger, tolerate))
    e.batch(Note(text="bad"), Note(text="next"))
    assert sorted(e.sql(f"SELECT entry FROM {ledger}")) == ["bad", "next"]


@pytest.mark.parametrize("url", ["postgresql"], indirect=True)
def test_a_batch_that_fails_at_commit_is_run_singly(endpoint, ledger):
    e = endpoint(writer(f"{ledger}_d"), retry_delays=[])
    e.sql(f"CREATE TABLE {ledger}_d (entry text UNIQUE DEFERRABLE INITIALLY DEFERRED)")
    e.batch(*(Note(text=text) for text in "aba"))
    e.run()
    assert sorted(e.sql(f"SELECT entry FROM {ledger}_d")) == ["a", "b"]
    assert [each.attempts for each in e.failed.list()] == [3]


class Death(BaseException):
    pass


def test_a_message_that_keeps_killing_its_process_is_parked_and_its_neighbours_are_not(
    endpoint, ledger
):
    die = fails(error=Death)
    e = endpoint(writer(ledger, die))
    with pytest.raises(Death):
        e.batch(*(Note(text=text) for text in ["a", "bad", "c"]))
    for _ in range(4):
        with pytest.raises(Death):
            e.advance(10)
    e.advance(10)
    # Twice with its neighbours, then three times alone.
    assert die.calls == 5
    assert sorted(e.sql(f"SELECT entry FROM {ledger}")) == ["a", "c"]
    assert ["died 3 times" in each.error for each in e.failed.list()] == [True]


def test_a_claimant_that_only_lost_its_lease_is_not_counted_as_dead(endpoint, monkeypatch):
    cls = diary()
    e = endpoint(cls)
    e.send(Open())

    def overtaken(point, rows):
        if point == "claimed":
            e.sql("UPDATE celery_sagas_messages SET token = 'x' WHERE seq = :s", s=rows[0].seq)

    monkeypatch.setattr(crash, "hook", overtaken)
    for _ in range(6):
        e.advance(2)
    monkeypatch.setattr(crash, "hook", None)
    e.advance(2)
    assert (e.state(cls, "k").seen, e.failed.list()) == (["open"], [])


@on_servers
def test_a_lost_connection_spends_no_retries_however_the_handler_reports_it(endpoint, url):
    cuts = []

    def cut(saga, message, ctx):
        if len(cuts) < 4:
            cuts.append(1)
            postgresql = url.startswith("postgresql")
            kill = (
                "SELECT pg_terminate_backend(pg_backend_pid())"
                if postgresql
                else "KILL CONNECTION_ID()"
            )
            with pytest.raises(sa.exc.DBAPIError):
                ctx.session.execute(sa.text(kill))
            raise Unrecoverable("The application's own words.") from None

    cls = diary(on_open=cut)
    e = endpoint(cls, immediate_retries=0, retry_delays=[])
    e.run(Open())
    for _ in range(4):
        e.advance(3)
    assert (e.state(cls, "k").seen, e.failed.list()) == (["open"], [])


@on_servers
def test_a_locked_saga_spends_no_retries_and_stalls_no_other(endpoint):
    cls = diary()
    e = endpoint(cls, immediate_retries=0, retry_delays=[])
    e.run(Open(), Open(key="free"))
    with e.runtime.transaction() as store:
        store.lock_sagas([Address("Diary", "k")])
        e.batch(Note(), Note(), Note(key="free"))
        e.run()
        assert e.state(cls, "free").seen == ["open", "note"]
    e.sagas._parts.loop._shared.busy._until.clear()
    e.advance(3)
    assert (e.state(cls, "k").seen, e.failed.list()) == (["open", "note", "note"], [])


@pytest.mark.slow
def test_racing_workers_dispatchers_and_writers_end_with_exact_totals(endpoint):
    """On empty tables, where MySQL likes to scan and so to lock everything."""
    cls = diary()
    settings = {"immediate_retries": 0, "retry_delays": [], "retention": 0.01, "batch_size": 7}
    first = endpoint(cls, **settings)
    everyone = [first, *(endpoint(cls, endpoint=first.endpoint, **settings) for _ in range(10))]
    for each in everyone:
        each.runtime.clock = None
    done, errors = threading.Event(), []

    def write(e, n):
        for turn in range(10):
            e.sagas.send(Open(key=f"k{turn % 3}", after=0.01), message_id=f"{n}-{turn}")

    def work(e):
        while not done.wait(0.002):
            e.sagas._parts.loop.work()
            e.dispatcher.tick()

    def guarded(function, *arguments):
        try:
            function(*arguments)
        except Exception as error:
            if fault_of(error) != "conflict" or function is write:
                errors.append(error)
            else:
                guarded(function, *arguments)

    jobs = [(write, e, n) for n, e in enumerate(everyone[:8])] + [(work, e) for e in everyone[8:]]
    threads = [threading.Thread(target=guarded, args=job) for job in jobs]
    for thread in threads:
        thread.start()

    def seen():
        return [text for n in range(3) if (saga := first.state(cls, f"k{n}")) for text in saga.seen]

    try:
        wait_until(lambda: errors or len(seen()) >= 160, "all messages and timeouts")
    finally:
        done.set()
        for thread in threads:
            thread.join()
    assert (errors, first.failed.list()) == ([], [])
    assert (seen().count("open"), seen().count("ring"), len(first.rows("sagas"))) == (80, 80, 3)
