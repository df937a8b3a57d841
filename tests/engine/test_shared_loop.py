"""One loop serves all of a pool's threads, and outlasts the connections that it uses."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import sqlalchemy as sa

from celery_sagas.store.dialects.script import Script
from celery_sagas.store.messages import Messages
from celery_sagas.worker.dispatcher import Dispatcher
from celery_sagas.worker.loop import Loop
from celery_sagas.worker.upkeep import Upkeep
from tests.engine.parts import Note, collector
from tests.support.driven import migrated_database
from tests.support.racing import before_the_next


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    """Only with this driver do questions wait to be sent together."""
    with migrated_database("psycopg", tmp_path_factory.mktemp("loop")) as url:
        yield url


@pytest.fixture
def got_and_endpoint(endpoint):
    """On the database's clock, a search also asks about old transactions: here, only the first."""
    got, collect = collector(Note)
    e = endpoint(collect)
    e.runtime.clock, e.runtime.stopwatch = None, lambda: 0.0
    e.send(Note())
    return got, e


def lose_the_database():
    raise sa.exc.OperationalError(None, None, OSError("gone"), connection_invalidated=True)


def test_a_thread_claims_while_another_waits_for_the_database(got_and_endpoint, monkeypatch):
    got, e = got_and_endpoint
    loop, seen = Loop(e.runtime), []

    def work_in_another_thread():
        with ThreadPoolExecutor(1) as pool:
            pool.submit(loop.work).result()
        seen.extend(got)

    before_the_next(monkeypatch, Script, "_run", work_in_another_thread)
    loop.work()

    assert seen == got == [Note()]
    assert e.rows("messages") == []


def test_the_claim_after_one_that_lost_the_database_is_handled(got_and_endpoint, monkeypatch):
    got, e = got_and_endpoint
    loop = Loop(e.runtime)
    before_the_next(monkeypatch, Messages, "claim", lose_the_database)
    loop.work()
    assert got == []

    loop.work()

    assert got == [Note()]


def test_the_survey_after_one_that_lost_the_database_finds_the_work(got_and_endpoint, monkeypatch):
    _, e = got_and_endpoint
    dispatcher, wakes = Dispatcher(e.runtime), e.publisher.wakes
    before_the_next(monkeypatch, Upkeep, "survey", lose_the_database)
    with pytest.raises(sa.exc.OperationalError):
        dispatcher.tick()

    dispatcher.tick()

    assert e.publisher.wakes == wakes + 1
