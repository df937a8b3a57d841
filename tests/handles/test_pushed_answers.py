"""A ring ends a wait without a poll, and a poll ends it without a ring."""

import asyncio
import json
import threading
from concurrent.futures import Future
from contextlib import ExitStack

import pytest
import redis
from celery import Celery

from celery_sagas import Context, Flow, Message, Sagas, WorkflowFailed, asking
from celery_sagas.broker import bell
from celery_sagas.engine.lanes import hash_of
from celery_sagas.operations import polling
from celery_sagas.runs import waiting
from celery_sagas.testing.waiting import wait_until
from tests.support.brokers import isolated_settings

pytestmark = pytest.mark.slow

# A wait that nothing ends looks once more when it gives up, so a test must fail before that.
PATIENCE, NEVER = 60, 3600
PROBE = 7


class Quote(Message):
    text: str


class Quoted(Message):
    text: str


def quote(message: Quote, ctx: Context) -> None:
    ctx.reply(Quoted(text=message.text.upper()))


async def shout(flow: Flow, text: str) -> str:
    if not text:
        raise ValueError("nothing to shout")
    return text.upper()


class Pair:
    """A web process and a worker, which share only the database and the broker."""

    def __init__(self, database_url, settings):
        self.web, self.worker = (self._process(database_url, settings) for _ in range(2))
        self.web.migrate()
        self.shout = self.web.workflow(shout)
        self.worker.workflow(shout)
        self.runtime = self.web._parts.runtime

    @staticmethod
    def _process(database_url, settings):
        app = Celery("pushed", set_as_current=False)
        app.conf.update(settings, sagas_database_url=database_url)
        app.conf.update(sagas_immediate_retries=0, sagas_retry_delays=[])
        sagas = Sagas(app)
        sagas.handler(quote)
        return sagas

    def subscribe(self):
        """Wait until the web process hears the worker's rings."""
        heard = []

        def is_heard():
            self.worker._parts.runtime.publisher.ring([PROBE])
            return self.runtime.publisher.listen(hear) and PROBE in heard

        def hear(hashes):
            heard.extend(hashes)

        wait_until(is_heard, "a ring to arrive", timeout=PATIENCE)

    def answer(self, wait, meanwhile=lambda: None):
        """Return what the wait gives, when the work is done only after it has begun."""
        result = Future()

        def run():
            try:
                result.set_result(wait(self))
            except Exception as error:
                result.set_exception(error)

        threading.Thread(target=run, daemon=True).start()
        wait_until(lambda: result.done() or self._has_waiter(), "a waiter", timeout=PATIENCE)
        meanwhile()
        self.worker._parts.loop.work()
        return result.result(PATIENCE)

    def _has_waiter(self):
        shared = list(self.runtime.shared.values())
        return any(each._waiting for each in shared if isinstance(each, polling.Poller))


def ask(pair, **options):
    return pair.web.ask(Quote(text="secret"), Quoted, timeout=NEVER, **options).text


def ask_async(pair):
    return asyncio.run(pair.web.aio.ask(Quote(text="secret"), Quoted, timeout=NEVER)).text


def get(pair):
    return pair.shout.delay("secret").get(NEVER)


def get_async(pair):
    return asyncio.run(pair.shout.delay("secret").aio.get(NEVER))


WAITS = ask, ask_async, get, get_async


@pytest.fixture
def new_pair(sqlite_url):
    def new(broker_url, endpoint):
        pair = Pair(sqlite_url, isolated_settings(broker_url, endpoint))
        stack.callback(pair.web.close)
        stack.callback(pair.worker.close)
        return pair

    with ExitStack() as stack:
        yield new


@pytest.fixture
def pair(new_endpoint, new_pair, broker_url):
    pair = new_pair(broker_url, new_endpoint(broker_url))
    pair.subscribe()
    return pair


@pytest.fixture
def no_polling(monkeypatch):
    for name in "_SHORTEST_PAUSE", "_PAUSE_IF_RUNG":
        monkeypatch.setattr(polling, name, NEVER)
    for module in asking, waiting:
        monkeypatch.setattr(module, "_LONGEST_PAUSE", NEVER)


def test_a_ring_ends_each_kind_of_wait(pair, no_polling):
    for wait in WAITS:
        assert pair.answer(wait) == "SECRET"
    with pytest.raises(WorkflowFailed, match="nothing to shout"):
        pair.answer(lambda _: pair.shout.delay("").get(NEVER))


def test_rings_arrive_again_after_close(pair, no_polling):
    pair.web.close()
    pair.subscribe()

    assert pair.answer(ask) == "SECRET"


def test_a_ring_holds_only_hashes(pair, no_polling, monkeypatch):
    messages, heard = [], bell.BellListener._heard

    def note(listener, hashes, message):
        messages.append(message)
        heard(listener, hashes, message)

    pair.web.close()
    monkeypatch.setattr(bell.BellListener, "_heard", note)
    pair.subscribe()

    pair.answer(lambda _: ask(pair, message_id="secret-id"))
    handle = pair.shout.delay("secret")
    pair.answer(lambda _: handle.get(NEVER))

    rung = {each for message in messages for each in json.loads(message.body)}
    assert rung - {PROBE} == {hash_of("secret-id"), hash_of(handle.key)}
    sent = repr([(e.body, e.headers, e.properties, e.delivery_info) for e in messages]).lower()
    assert not [each for each in ("secret", handle.id, handle.key) if each in sent]


def test_a_poll_ends_a_wait_whose_ring_is_lost(pair, monkeypatch):
    monkeypatch.setattr(bell, "ring", lambda *_: None)

    for wait in WAITS:
        assert pair.answer(wait) == "SECRET"


def test_a_poll_ends_waits_while_the_broker_is_away(private_redis, new_pair):
    pair = new_pair(private_redis.url(), "pushed")
    pair.subscribe()

    assert pair.answer(ask, meanwhile=private_redis.kill) == "SECRET"

    wait_until(lambda: not pair.runtime.publisher.listen(list), "the listener to notice")
    for wait in WAITS:
        assert pair.answer(wait) == "SECRET"


def test_a_worker_that_may_not_ring_says_so_once_and_polls_answer(private_redis, new_pair, caplog):
    def warnings():
        return [each for each in caplog.messages if "cannot be pushed" in each]

    pair = new_pair(private_redis.url(), "pushed")
    with redis.Redis.from_url(private_redis.url()) as server:
        server.execute_command("ACL", "SETUSER", "default", "resetchannels")

    assert pair.answer(ask) == "SECRET"
    wait_until(warnings, "the warning")
    assert pair.answer(get) == "SECRET"
    pair.worker.close()

    assert len(warnings()) == 1
