"""Kills and outages that are not a message's fault neither park it nor leave it locked."""

import os
import socket
from contextlib import suppress
from datetime import timedelta

import pytest
import sqlalchemy as sa

from celery_sagas.engine import crash
from celery_sagas.worker.holding import Holding
from celery_sagas.worker.loop import Loop
from tests.engine.parts import Note, Open, diary
from tests.support import wait_until

pytestmark = pytest.mark.every_database


class Killed(BaseException):
    pass


def kill_next(e, monkeypatch, point):
    """A process claims all that is ready, and is killed at the point."""

    def kill(reached, rows):
        if reached == point:
            raise Killed

    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(crash, "hook", kill)
        loop = Loop(e.runtime)
        loop.pace.seconds_each = 0.0
        loop.step()
    e.now += timedelta(seconds=10)


def deaths(e):
    return [row.deaths for row in e.rows("messages")]


def outage(*_):
    raise sa.exc.OperationalError("COMMIT", {}, ConnectionError(), connection_invalidated=True)


def test_a_death_is_not_counted_against_a_whole_batch(endpoint, monkeypatch):
    e = endpoint(diary())
    e.send(Open(key="a"), Open(key="b"))
    kill_next(e, monkeypatch, "claimed")
    kill_next(e, monkeypatch, "before_commit")
    assert deaths(e) == [0, 0]
    kill_next(e, monkeypatch, "before_commit")
    assert sorted(deaths(e)) == [0, 1]


def test_a_death_whose_count_was_committed_unheard_is_taken_back(endpoint, monkeypatch):
    e, committed = endpoint(cls := diary()), Holding.committed
    e.send(Open())
    kill_next(e, monkeypatch, "claimed")
    monkeypatch.setattr(Holding, "committed", outage)
    for _ in range(4):
        with pytest.raises(sa.exc.OperationalError):
            e.advance(10)
    monkeypatch.setattr(Holding, "committed", committed)
    e.advance(10)
    assert (e.failed.list(), e.state(cls, "k").seen) == ([], ["open"])


def test_a_death_that_was_taken_back_is_not_restored_by_the_next_claimant(endpoint, monkeypatch):
    e = endpoint(diary())
    e.send(Open())
    kill_next(e, monkeypatch, "claimed")
    [row] = e.rows("messages")
    e.runtime.transact(lambda store: store.messages.update([row.seq], deaths=1))

    def take_back_then_kill(point, rows):
        if point != "claimed":
            raise Killed
        e.runtime.transact(lambda store: store.messages.take_back_death([row.seq]))

    monkeypatch.setattr(crash, "hook", take_back_then_kill)
    with pytest.raises(Killed):
        e.run()
    assert deaths(e) == [1]


def test_slow_workers_that_take_a_row_from_each_other_do_not_park_it(endpoint, monkeypatch):
    e, run = endpoint(cls := diary()), Holding.count_death
    e.send(Open())
    kill_next(e, monkeypatch, "claimed")

    def slowly(*arguments):
        alive = run(*arguments)
        e.now += timedelta(seconds=2)
        Loop(e.runtime).step()
        return alive

    monkeypatch.setattr(Holding, "count_death", slowly)
    e.run()
    assert (e.failed.list(), e.state(cls, "k").seen) == ([], ["open"])


@pytest.mark.parametrize("url", ["postgresql"], indirect=True)
def test_a_statement_whose_worker_has_gone_does_not_keep_its_saga_locked(endpoint):
    def vanish_once(saga, message, ctx):
        if not vanished:
            vanished.append(raw := ctx.session.connection().connection.driver_connection.pgconn)
            raw.send_query(b"SELECT pg_sleep(600)")
            with socket.socket(fileno=os.dup(raw.socket)) as link:
                link.shutdown(socket.SHUT_RDWR)
            ctx.session.execute(sa.text("SELECT 1"))

    def is_handled():
        e.now += timedelta(seconds=2)
        with suppress(sa.exc.OperationalError):
            Loop(e.runtime).step()
        return "note" in e.state(cls, "k").seen

    vanished, e = [], endpoint(cls := diary(on_note=vanish_once))
    e.run(Open())
    e.send(Note())
    wait_until(is_handled)
