"""Every way in which a task can end, called and enqueued, on every pool."""

import uuid
from collections.abc import Callable
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any, NamedTuple

import pytest
from celery import chain, chord, group, signature

from celery_sagas import RetryPolicy
from tests.calls.app import runs
from tests.calls.ways import Try, trying
from tests.support.servers import fresh_database, server_url
from tests.support.site import deployed

pytestmark = pytest.mark.slow

PROCESSES = ("prefork", "spawn")
POOLS = (*PROCESSES, "threads", "gevent", "solo")
KILLABLE = (*PROCESSES, "gevent")
OK = ["ok"]


class Way(NamedTuple):
    # Given a label, the signature.
    task: Callable[[str], Any]
    # The result that its workflow is given, or how the text of its failure begins.
    told: Any
    runs: int = 1
    # The state in which it ends when it is enqueued.
    state: str = "done"
    is_unknown: bool = False
    pools: tuple[str, ...] = POOLS
    attempts: int | None = None
    is_terminated: bool = False
    # If it differs. `enqueue` has no `raises=`.
    runs_if_enqueued: int | None = None
    # Whether it goes to the failed list when it is enqueued.
    is_listed: bool = False


def ends(how, name="ends", **options):
    return lambda label: signature(name, kwargs={"label": label, "how": how}, **options)


def plain(name):
    return lambda label: signature(name, kwargs={"label": label})


def refused(name):
    return ends("returns", name, serializer="pickle")


def in_turn(*hows):
    return lambda label: chain(*(ends(how)(label) for how in hows))


def joined(*hows):
    return lambda label: chord([ends(how)(label) for how in hows], ends("returns")(label))


RAISED, LIMIT = "failed: ValueError: no", "failed: TimeLimitExceeded"
UNREAD = "failed: None: The worker "
WAYS = {
    "returns": Way(ends("returns"), OK),
    "is slow": Way(ends("is slow"), OK),
    "has its own __call__": Way(plain("called"), ["called", 1]),
    "raises": Way(ends("raises"), RAISED, state="failed"),
    "raises what was expected": Way(
        ends("declines"), "declined: ('visa',) 51", 1, "failed", attempts=3, runs_if_enqueued=3
    ),
    "returns what cannot be kept": Way(
        ends("returns an object", ignore_result=True),
        "failed: None: The task succeeded, but",
        is_unknown=True,
    ),
    "ignores": Way(ends("ignores"), "failed: None: The task raised Ignore", state="failed"),
    "rejects": Way(ends("rejects"), "failed: None: The task rejected", state="failed"),
    "requeues": Way(ends("requeues", "ends late"), OK, 2),
    "requeues what was acknowledged": Way(ends("requeues"), OK, 2),
    "retries": Way(ends("retries"), OK, 2),
    "retries at a naive time": Way(ends("retries at a naive time"), OK, 2),
    "retries at a text": Way(ends("retries at a text"), OK, 2),
    "retries without raising": Way(ends("retries without raising"), OK, 2),
    "retries too often": Way(ends("retries for ever"), "failed: MaxRetriesExceeded", 2, "failed"),
    "retries with arguments, and dies": Way(
        ends("retries with arguments, and dies"), ["new", "ok"], 3, pools=PROCESSES
    ),
    "sends itself again": Way(ends("sends itself again"), OK, 2),
    "is retried by its policy": Way(ends("raises once"), OK, 2, attempts=3),
    "outlasts its policy": Way(ends("raises"), RAISED, 3, "failed", attempts=3),
    "is retried in a chord": Way(joined("raises once"), [[OK], "ok"], 3, attempts=2),
    "is replaced": Way(ends("is replaced"), OK, 2),
    "is replaced twice": Way(ends("is replaced twice"), OK, 3),
    "is replaced by a chain": Way(ends("is replaced by a chain"), [OK, "ok"], 3),
    "is replaced by a group": Way(ends("is replaced by a group"), [OK, OK], 3),
    "is replaced in a chain": Way(
        in_turn("is replaced by a group", "returns"), [[OK, OK], "ok"], 4
    ),
    "is replaced in a chord": Way(joined("is replaced"), [[OK], "ok"], 3),
    "is replaced by a group that raises": Way(
        in_turn("is replaced by a group that raises", "returns"), "failed: ", 3, "failed"
    ),
    "is replaced by one that dies": Way(
        ends("is replaced by one that dies"), OK, 3, pools=PROCESSES
    ),
    "raises in a chain": Way(in_turn("returns", "raises", "returns"), RAISED, 2, "failed"),
    "raises in a chord": Way(joined("raises", "returns"), "failed: ", 2, "failed"),
    "ends its chain": Way(
        in_turn("ends its chain", "returns"), "failed: None: A task ended", 1, "failed"
    ),
    "dies once": Way(ends("dies once"), OK, 2, pools=PROCESSES),
    "exits once": Way(ends("exits once"), OK, 2, pools=(*PROCESSES, "threads")),
    "always dies": Way(
        ends("dies"),
        "failed: None: The worker died 3",
        3,
        "failed",
        True,
        PROCESSES,
        is_listed=True,
    ),
    "meets its soft limit": Way(
        ends("sleeps", soft_time_limit=2), "failed: SoftTimeLimit", 1, "failed", pools=PROCESSES
    ),
    "meets its hard limit": Way(ends("sleeps", time_limit=3), LIMIT, 1, "failed", True, KILLABLE),
    "meets its hard limit twice": Way(
        ends("sleeps", time_limit=3), LIMIT, 2, "failed", True, KILLABLE, attempts=2
    ),
    "is terminated": Way(
        ends("sleeps"),
        "failed: None: The task was revoked, and",
        1,
        "cancelled",
        True,
        KILLABLE,
        3,
        True,
    ),
    "expires": Way(
        ends("returns", expires=0.0001), "failed: None: The task expired", 0, "cancelled"
    ),
    "is not registered": Way(
        plain("nothing"), "failed: None: The task nothing is not", 0, "failed", is_listed=True
    ),
    "is not accepted": Way(refused("ends"), UNREAD, 0, "failed", is_listed=True),
    "is not registered or accepted": Way(refused("nothing"), UNREAD, 0, "failed", is_listed=True),
    "is not accepted in a chain": Way(
        lambda label: ends("returns")(label) | refused("ends")(label),
        *(UNREAD, 1, "failed", True),
        is_listed=True,
    ),
    "cannot be decoded": Way(
        ends("returns", serializer="garbled"), UNREAD, 0, "failed", is_listed=True
    ),
    "is awaited": Way(ends("returns", "awaits"), True),
    "is awaited, and raises": Way(ends("raises", "awaits"), RAISED, state="failed"),
    "is awaited, and retried by Celery": Way(plain("auto"), "ok", 2),
    "raises CancelledError": Way(
        ends("is cancelled", "awaits"), "failed: CancelledError", 1, "cancelled", True, attempts=3
    ),
}


@contextmanager
def site_with(pool, folder):
    database, broker = (
        ("mysql", "rabbitmq") if pool in ("threads", "gevent") else ("postgresql", "redis")
    )
    settings = {
        "folder": str(folder),
        "sagas_call_lease": 3,
        "result_backend": server_url("redis"),
        "worker_enable_remote_control": True,
        "worker_pool_start_method": "spawn" if pool == "spawn" else "fork",
        "worker_proc_alive_timeout": 120,
    }
    with (
        fresh_database(database, folder) as url,
        deployed("tests.calls.ways", url, server_url(broker), **settings) as site,
    ):
        site.folder, site.pool, site.started = folder, pool, {}
        site.worker(pool="solo", queues=[site.endpoint])
        site.worker(
            pool="prefork" if pool == "spawn" else pool,
            concurrency=2 if pool == "spawn" else 4,
            queues=[f"{site.endpoint}.tasks"],
        )
        yield site


@pytest.fixture(scope="module")
def site_for(tmp_path_factory):
    """Not a parametrized fixture: pytest would order the ways so that each had new workers."""
    with ExitStack() as stack:
        yield cache(
            lambda pool: stack.enter_context(site_with(pool, tmp_path_factory.mktemp("ways")))
        )


@pytest.fixture
def site(request, site_for):
    return site_for(request.param)


def count(site, label):
    return len(runs(site.folder, label))


def start(site, task, attempts=None):
    key = uuid.uuid4().hex
    site.sagas.send(Try(key=key, task=task(key), attempts=attempts))
    return key


def call_and_enqueue(site, way):
    label, retry = uuid.uuid4().hex, way.attempts and RetryPolicy(way.attempts, delay=0.5)
    task_id = site.sagas.enqueue(way.task(label), retry=retry)
    return start(site, way.task, way.attempts), label, task_id


def state_of(site, task_id):
    found = "SELECT state FROM celery_sagas_tasks WHERE message_id = :id AND kind = 'task'"
    [(state,)] = site.sql(found, id=task_id)
    return state if state in ("done", "failed", "cancelled") else None


@pytest.mark.parametrize(
    ("site", "name"),
    [(pool, name) for pool in POOLS for name, way in WAYS.items() if pool in way.pools],
    indirect=["site"],
)
def test_a_task_is_followed_to_its_end(site, name):
    way = WAYS[name]
    if not site.started:
        # They take less time side by side. One that waits to be terminated would be in the way.
        others = {n: w for n, w in WAYS.items() if site.pool in w.pools and not w.is_terminated}
        site.started = {each: call_and_enqueue(site, others[each]) for each in others}
    key, label, task_id = site.started.get(name) or call_and_enqueue(site, way)
    if way.is_terminated:
        site.wait_until(lambda: count(site, key) and count(site, label))
        site.app.control.revoke([task_id, site.sagas.calls.list(key=key)[0].id], terminate=True)

    [outcome] = site.wait_until(lambda: runs(site.folder, f"{key}.told"), "the outcome")
    told = outcome["told"]
    assert told.startswith(way.told) if isinstance(way.told, str) else told == way.told, told
    assert site.wait_until(lambda: state_of(site, task_id), "the enqueued task") == way.state
    unfinished = "SELECT id FROM celery_sagas_tasks WHERE saga_key = :key AND length(body) > 0"
    site.wait_until(lambda: not site.sql(unfinished, key=key), "the call's other tasks")
    assert (count(site, key), count(site, label)) == (way.runs, way.runs_if_enqueued or way.runs)
    doubts = site.sql("SELECT meta FROM celery_sagas_calls c WHERE c.key = :key", key=key)
    assert any('"unknown"' in meta for (meta,) in doubts) == way.is_unknown
    assert bool(site.sagas.failed.get(task_id)) == way.is_listed


on_each_pool = pytest.mark.parametrize("site", POOLS, indirect=True)


@on_each_pool
def test_a_member_of_an_enqueued_group_that_raises_does_not_stop_the_others(site):
    label = uuid.uuid4().hex
    members = in_turn("raises", "returns"), in_turn("returns", "returns"), ends("returns")
    group_id = site.sagas.enqueue(group(each(label) for each in members))
    assert site.wait_until(lambda: state_of(site, group_id)) == "failed"
    assert count(site, label) == 4


@on_each_pool
def test_an_enqueued_group_is_listed_once_if_some_of_its_members_could_not_run(site):
    label = uuid.uuid4().hex
    members = ends("returns"), refused("ends"), plain("nothing")
    group_id = site.sagas.enqueue(group(each(label) for each in members))
    assert site.wait_until(lambda: state_of(site, group_id)) == "failed"
    [entry] = [each for each in site.sagas.failed.list() if each.id == group_id]
    assert (count(site, label), "A retry also repeats" in entry.error) == (1, True)


@on_each_pool
def test_a_requeued_task_that_was_acknowledged_does_not_wait_to_be_found_lost(site):
    task_id = site.sagas.enqueue(ends("requeues")(uuid.uuid4().hex))
    assert site.wait_until(lambda: state_of(site, task_id)) == "done"
    found = "SELECT copies FROM celery_sagas_tasks WHERE message_id = :id"
    assert [copies for (copies,) in site.sql(found, id=task_id)] == [0]


@on_each_pool
def test_a_spare_copy_runs_no_hook(site):
    label, marker = uuid.uuid4().hex, uuid.uuid4().hex
    task_id = site.sagas.enqueue(plain("hooked")(label))
    site.wait_until(lambda: state_of(site, task_id))
    address = {"endpoint": site.endpoint, "task": "hooked", "task_id": task_id, "job": task_id}
    errback = site.app.signature("celery_sagas.failed", kwargs={"address": address})
    site.app.send_task("hooked", kwargs={"label": label}, task_id=task_id, link_error=errback)
    later = site.sagas.enqueue(ends("retries")(marker))
    site.wait_until(lambda: state_of(site, later))
    hooks = [each["hook"] for each in runs(site.folder, f"{label}.hooks")]
    assert (count(site, label), hooks) == (1, ["before_start", "after_return"])


@on_each_pool
@pytest.mark.parametrize("how", ["watches", "polls", "waits"])
def test_an_abort_reaches_a_task_that_has_started(site, how):
    key = start(site, ends(how, "awaits" if how == "waits" else "ends"))
    site.wait_until(lambda: count(site, key))
    site.sagas.instances.abort(trying, key)

    if how == "waits":
        # It was cut short, so nobody knows whether it had its effect.
        site.wait_until(lambda: site.sagas.calls.list(key=key, status="undo_failed"))
        assert count(site, f"{key}.finally") == 1
    else:
        site.wait_until(lambda: site.sagas.instances.get(trying, key).status == "aborted")
    assert count(site, f"{key}.undone") == (how == "watches")
