"""Inline calls, and the outcomes that a task's own process handles, on real workers."""

import uuid
from contextlib import ExitStack
from functools import cache

import pytest
import sqlalchemy as sa
from celery import chain

from chaos.servers import PgBouncer, PostgreSQL
from tests.calls.app import runs
from tests.calls.inline_app import Caller, InTurn, Start, child, in_turn
from tests.contrib.test_task_events import listening
from tests.support.servers import fresh_database, server_url, started
from tests.support.site import deployed

pytestmark = pytest.mark.slow

# By name: the database, the broker, the worker's options and the app's settings.
STACKS = {
    "prefork": ("postgresql", "redis", {"pool": "prefork", "args": ["--task-events"]}, {}),
    "threads": ("mysql", "rabbitmq", {"pool": "threads"}, {}),
    "gevent": ("pgbouncer", "rabbitmq", {"pool": "gevent"}, {}),
    "solo": ("sqlite", "redis", {"pool": "solo"}, {}),
    "one process": ("postgresql", "redis", {"concurrency": 1}, {"keeps_groups_whole": True}),
    "time limit": ("sqlite", "redis", {"concurrency": 1, "args": ["--time-limit=600"]}, {}),
}
SETTINGS = {
    "sagas_call_lease": 2,
    "sagas_immediate_retries": 2,
    "sagas_retry_delays": [],
    "sagas_limits": {"two": {"concurrency": 2}},
    "event_exchange": "{endpoint}.reports",
    "result_expires": 600,
}
INLINE, BROKER = "inline", "broker"


def on(*stacks):
    return pytest.mark.parametrize("site", stacks, indirect=True)


on_every_pool = on("prefork", "threads", "gevent", "solo")


@pytest.fixture(scope="module")
def sites(tmp_path_factory):
    """`sites(name)` is that stack, whose worker is started on first use."""

    def start(name):
        database, broker, options, settings = STACKS[name]
        folder = tmp_path_factory.mktemp("runs")
        if database == "pgbouncer":
            url = started(PgBouncer(started(PostgreSQL(), stack)), stack).url()
        else:
            url = stack.enter_context(fresh_database(database, folder))
        settings = SETTINGS | settings | {"folder": str(folder)}
        if name == "prefork":
            settings["result_backend"] = server_url("redis")
        module = "tests.calls.inline_app"
        site = stack.enter_context(deployed(module, url, server_url(broker), **settings))
        site.folder = folder
        if database == "pgbouncer":
            site.engine.dispose()
            site.engine = sa.create_engine(url, connect_args={"prepare_threshold": None})
        site.worker(**options)
        return site

    with ExitStack() as stack:
        yield cache(start)


@pytest.fixture
def site(request, sites):
    return sites(getattr(request, "param", "prefork"))


class Job:
    def __init__(self, site):
        self.site, self.key = site, uuid.uuid4().hex

    def task(self, label, does="", times=1, name="work"):
        return self.site.app.signature(name, [f"{self.key}.{label}", does, times])

    def start(self, *tasks, then="", **options):
        self.count = len(tasks)
        self.site.sagas.send(Start(key=self.key, tasks=list(tasks), options=options, then=then))
        return self

    def in_turn(self, *tasks, **options):
        self.site.sagas.send(InTurn(key=self.key, tasks=list(tasks), **options))
        return self.site.sagas.handle(in_turn, self.key)

    def told(self, count=None):
        def told():
            state = self.site.sagas.state(Caller, self.key)
            return state and len(state.told) >= (count or self.count) and state.told

        return self.site.wait_until(told, "the outcomes")

    def failed(self):
        def failed():
            return [each for each in self.site.sagas.failed.list() if each.key == self.key]

        return self.site.wait_until(failed, "a failed message")

    def runs(self, label):
        return runs(self.site.folder, f"{self.key}.{label}")

    def ways(self, label):
        return [each["way"] for each in self.runs(label)]

    def wait_for(self, label):
        return self.site.wait_until(lambda: self.runs(label), f"a run of {label}")

    def open_gate(self):
        (self.site.folder / f"{self.key}.gate").touch()

    def column(self, name, label):
        query = f"SELECT {name} FROM celery_sagas_tasks WHERE message_id = :id"
        return [value for (value,) in self.site.sql(query, id=self.runs(label)[0]["id"])]


@pytest.fixture
def job(site):
    job = Job(site)
    yield job
    job.open_gate()


# What a task can do


@on_every_pool
def test_a_saga_gets_each_result_and_error(job):
    told = job.start(*(job.task(str(n)) for n in range(20)), job.task("bad", "raise")).told()
    *results, failure = sorted(told)
    assert sorted(map(int, results)) == list(range(20))
    assert "ValueError: on purpose" in failure
    assert [job.ways(label) for label in (*results, "bad")] == [[INLINE]] * 21


@on_every_pool
def test_a_workflow_gets_results_and_errors_and_only_the_first_attempt_is_inline(job):
    tasks = {
        "fine": job.task("fine"),
        "missed": job.task("missed", "miss"),
        "flaky": job.task("flaky", "raise"),
        "broken": job.task("broken", "raise", times=9),
    }
    told = job.in_turn(*tasks.values(), attempts=2).get(120)
    assert told == ["fine", "KeyError('missed')", "flaky", "failed: ValueError"]
    assert list(map(job.ways, tasks)) == [[INLINE]] * 2 + [[INLINE, BROKER]] * 2


@on_every_pool
@pytest.mark.parametrize(
    ("does", "name"), [("retry", "work"), ("requeue", "work"), ("requeue", "late")]
)
def test_a_task_that_asks_to_run_again_does_so_through_the_broker(job, does, name):
    assert job.start(job.task("a", does, name=name)).told() == ["a"]
    assert job.ways("a") == [INLINE, BROKER]
    assert len({each["id"] for each in job.runs("a")}) == 1


@on("prefork", "threads")
def test_a_replacement_goes_through_the_broker_and_gives_the_result(job):
    assert job.start(job.task("a", "replace")).told() == ["replacement"]
    assert (job.ways("a"), job.ways("replacement")) == ([INLINE], [BROKER])


def test_a_rejection_fails_the_call(job):
    [told] = job.start(job.task("a", "reject")).told()
    assert told.startswith("failed") and "on purpose" in told
    assert job.ways("a") == [INLINE]


@on_every_pool
def test_a_coroutine_is_awaited(job):
    assert job.start(job.site.app.signature("awaited", [f"{job.key}.a"])).told() == ["awaited"]
    assert len(job.runs("a")) == 1
    assert "awaited is called with inline=True" not in job.site.workers[0].logs()


def test_headers_callbacks_and_the_result_backend_work(job):
    first = job.task("a").set(headers={"tenant": "north"})
    first.link(job.site.app.signature("undo", [f"{job.key}.linked"]))
    second = job.task("b", "raise")
    second.link_error(job.task("errback").set(immutable=True))
    job.start(first, second).told()
    [a], [b] = job.runs("a"), job.runs("b")
    assert (a["way"], a["tenant"], b["way"], b["tenant"]) == (INLINE, "north", INLINE, None)
    assert job.wait_for("linked.undo") == [{"result": "a"}]
    job.wait_for("errback")
    results = [job.site.app.AsyncResult(each["id"]) for each in (a, b)]
    assert [each.state for each in results] == ["SUCCESS", "FAILURE"]
    assert results[0].result == "a"


def test_a_monitor_sees_a_task_start_and_end(job):
    with listening(job.site) as tasks:

        def seen(label):
            tasks()
            return tasks.state.tasks.get(job.wait_for(label)[0]["id"])

        def reaches(label, state):
            return job.site.wait_until(lambda: (e := seen(label)) and e.state == state and e)

        job.start(job.task("slow", "wait"), job.task("bad", "raise"))
        assert reaches("slow", "STARTED").name == "work"
        job.open_gate()
        assert reaches("slow", "SUCCESS").result == "'slow'"
        assert "on purpose" in reaches("bad", "FAILURE").exception
    assert job.ways("slow") == job.ways("bad") == [INLINE]


@on_every_pool
def test_progress_is_seen_while_the_task_runs(job):
    handle = job.in_turn(job.task("a", "wait"))
    [progress] = next(each.progress for each in handle.watch(120) if each.progress)
    assert (progress.state, progress.meta) == ("WAITING", {"for": "a"})
    job.open_gate()
    assert handle.get(120) == ["a"] and job.ways("a") == [INLINE]


@on_every_pool
def test_an_abort_cancels_the_running_task_and_undoes_both_through_the_broker(job):
    handle = job.in_turn(job.task("a"), job.task("b", "watch"), job.task("c"))
    job.wait_for("b")
    handle.abort()
    job.site.wait_until(lambda: handle.status == "aborted")
    assert [job.ways(label) for label in "abc"] == [[INLINE], [INLINE], []]
    assert [job.runs(f"{label}.undo") for label in "ab"] == [[{"result": e}] for e in "ab"]
    assert job.ways("a.undoing") == job.ways("b.undoing") == [BROKER]


def test_a_call_times_out_while_its_task_runs(job):
    job.start(job.task("a", "wait"), timeout=86_400).wait_for("a")
    bring_forward = "UPDATE celery_sagas_messages SET available_at = now(), ordered_at = now()"
    job.site.sql(f"{bring_forward} WHERE available_at > now() + interval '1 hour'")
    assert job.told() == ["timed out"]
    job.open_gate()
    job.site.wait_until(lambda: "running" not in job.column("state", "a"))
    assert job.ways("a") == [INLINE] and job.runs("handler") == []


# What goes through the broker


@on("one process")
@pytest.mark.parametrize(
    ("name", "task_options", "options", "reason"),
    [
        ("limited", {}, {}, "it has a time_limit"),
        ("softly_limited", {}, {}, "it has a soft_time_limit"),
        ("work", {"time_limit": 600}, {}, "it has a time_limit"),
        ("rated", {}, {}, "it has a rate_limit"),
        ("work", {"expires": 600}, {}, "it expires"),
        ("work", {"countdown": 0.01}, {}, "it has an ETA"),
        ("work", {}, {"limit": "two"}, "it has a limit="),
        ("requested", {}, {}, "it has a Request class of its own"),
    ],
)
def test_a_task_that_needs_the_pool_goes_through_the_broker(
    job, name, task_options, options, reason
):
    tasks = [job.task(label, name=name).set(**task_options) for label in "ab"]
    assert sorted(job.start(*tasks, **options).told()) == ["a", "b"]
    assert job.ways("a") == job.ways("b") == [BROKER]
    assert warnings(job.site, name, reason) == 1


def warnings(site, name, reason):
    line = f"{name} is called with inline=True, but goes through the broker because {reason}"
    return site.workers[0].logs().count(f"] {line}")


@on("one process")
def test_a_canvas_goes_through_the_broker(job):
    steps = chain(job.task("a"), job.task("b").set(immutable=True))
    assert job.start(steps, steps.clone()).told() == ["b", "b"]
    assert job.ways("a") == job.ways("b") == [BROKER] * 2
    assert job.site.workers[0].logs().count("because it is more than one task") == 1


@on("one process")
def test_a_workflows_task_goes_through_the_broker(job):
    # Without a callback it would be a child, for which inline= is refused.
    task = job.site.app.signature(child.s().task)
    task.link(job.task("linked").set(immutable=True))
    assert job.start(task, task).told() == ["child"] * 2
    assert warnings(job.site, task.task, "it starts a workflow") == 1


@on("one process")
def test_a_task_that_this_worker_would_not_be_given_is_left_in_its_queue(job):
    site, queue = job.site, f"{job.site.endpoint}.errors"
    job.start(*[job.task("a").set(queue=queue)] * 2)
    with site.app.connection_for_write() as connection:
        site.wait_until(lambda: connection.default_channel.client.llen(queue) == 2)
    assert job.runs("a") == []
    assert warnings(site, "work", f"this worker does not consume its queue, {queue}") == 1


@on("one process")
def test_an_unregistered_task_fails_as_it_would_otherwise(job):
    told = job.start(*[job.task("a", name="unknown")] * 2).told()
    assert ["unknown is not registered" in each for each in told] == [True] * 2
    assert warnings(job.site, "unknown", "it is not registered in this worker") == 1


@on("one process")
def test_a_serializer_that_is_not_accepted_is_not_read_inline(job):
    job.start(*[job.task("a").set(serializer="pickle")] * 2)
    job.site.workers[0].wait_for_log("Refusing to deserialize untrusted content of type pickle")
    job.site.sagas.instances.abort(Caller, job.key)
    assert job.runs("a") == []
    assert warnings(job.site, "work", "this worker does not accept pickle") == 1


# Time limits


@on("time limit")
def test_no_task_runs_under_the_time_limit_of_a_wake_up(job):
    assert job.in_turn(job.task("a"), job.task("b")).get(120) == ["a", "b"]
    assert job.ways("a") == job.ways("b") == [BROKER]
    assert warnings(job.site, "work", "this worker gives its tasks a time limit") == 1


@pytest.mark.parametrize(
    ("site", "name", "options", "is_sent"),
    [
        ("one process", "work", {}, False),
        ("one process", "limited", {}, True),
        ("one process", "softly_limited", {}, True),
        ("one process", "work", {"time_limit": 600}, True),
        ("time limit", "work", {}, True),
    ],
    indirect=["site"],
)
def test_no_handler_runs_under_the_time_limit_of_a_task(job, name, options, is_sent):
    assert job.start(job.task("a", name=name).set(**options), inline=False).told() == ["a"]
    assert job.runs("handler") == [{"is_sent": is_sent}]


# Slow tasks and backlogs


@on_every_pool
def test_a_long_task_keeps_its_lease(job):
    job.start(job.task("a", "wait")).wait_for("a")
    ends = set()
    # A lease is renewed four times in its length.
    job.site.wait_until(lambda: ends.update(job.column("held_until", "a")) or len(ends) > 6)
    job.open_gate()
    assert job.told() == ["a"] and job.ways("a") == [INLINE]


@on("prefork", "threads", "gevent")
def test_a_slow_task_holds_back_neither_the_finished_nor_the_unstarted(job):
    job.start(job.task("a"), job.task("b"), job.task("slow", "wait"), job.task("c"), job.task("d"))
    assert sorted(job.told(4)) == list("abcd")
    job.open_gate()
    assert job.told()[-1] == "slow"
    assert [job.ways(label) for label in (*"abcd", "slow")] == [[INLINE]] * 5


def test_tasks_that_are_slow_to_prepare_still_start(job):
    tasks = [job.task(label, name="slow_to_prepare") for label in "ab"]
    assert sorted(job.start(*tasks).told()) == ["a", "b"]
    assert job.ways("a") == job.ways("b") == [INLINE]


@on("one process", "solo")
def test_an_ordinary_task_runs_amid_endless_inline_calls(job):
    job.start(*[job.task("first")] * 20, then="again").wait_for("again")
    job.task("ordinary").delay()
    # The calls never end until it has run, so that work is being done is no reason to wait on.
    job.site.wait_until(lambda: job.runs("ordinary"), progress=None)
    job.told()
    assert set(job.ways("again")) == {INLINE}


# Outcomes


@on_every_pool
def test_a_handler_that_raises_is_charged_its_attempts_and_no_task_runs_again(job):
    job.start(job.task("a"), job.task("bad"), job.task("b"), then="raise")
    [entry] = job.failed()
    assert (entry.attempts, "on purpose" in entry.error) == (3, True)
    job.site.sagas.failed.discard(entry.id)
    assert sorted(job.told(2)) == ["a", "b"]
    assert [job.ways(label) for label in ("a", "bad", "b")] == [[INLINE]] * 3


@on("prefork", "solo")
def test_a_handler_that_raises_alone_runs_as_often_as_it_has_attempts(job):
    job.start(job.task("bad"), then="raise")
    [entry] = job.failed()
    assert entry.attempts == len(job.runs("handler")) == 3
    assert job.ways("bad") == [INLINE]


def test_a_result_that_does_not_fit_is_listed_and_its_task_is_not_run_again(job):
    job.start(job.task("a", "misfit"))
    [entry] = job.failed()
    assert "valid string" in entry.error and job.ways("a") == [INLINE]


@on("one process", "solo", "threads")
@pytest.mark.parametrize("inline", [True, False])
def test_an_outcome_follows_a_message_that_its_task_sent(job, inline):
    assert job.start(job.task("a", "send"), inline=inline).told(2) == ["note", "a"]


@on_every_pool
def test_a_paused_saga_keeps_the_outcome_until_it_is_resumed(job):
    instances = job.site.sagas.instances
    job.start(job.task("a", "wait")).wait_for("a")
    instances.pause(Caller, job.key)
    job.open_gate()
    job.site.wait_until(lambda: "running" not in job.column("state", "a"))
    # This one is younger, so the outcome has had its turn by its end.
    other = Job(job.site)
    other.start(other.task("a")).told()
    assert job.runs("handler") == []
    instances.resume(Caller, job.key)
    assert job.told() == ["a"] and job.ways("a") == [INLINE]


# Deaths


@on("one process")
def test_a_death_is_charged_only_to_the_task_that_then_dies_alone(job):
    told = job.start(job.task("a"), job.task("killer", "die", times=9), job.task("b")).told()
    *innocent, failure = sorted(told)
    assert innocent == ["a", "b"] and "died 3 times" in failure
    assert job.ways("killer") == [INLINE, BROKER, BROKER, BROKER]
    assert (job.ways("a"), job.ways("b")) == ([INLINE, BROKER], [BROKER])
    assert [job.column("deaths", label) for label in ("a", "b", "killer")] == [[0], [0], [3]]


@on("threads", "gevent")
def test_a_task_that_ends_its_thread_loses_its_lease_and_runs_again(job):
    assert job.start(job.task("a", "exit")).told() == ["a"]
    assert job.ways("a") == [INLINE, BROKER]


@on("one process")
@pytest.mark.parametrize(("inline", "ways"), [(False, [BROKER]), (True, [INLINE, BROKER])])
def test_a_handlers_crash_runs_only_an_inline_task_again(job, inline, ways):
    assert job.start(job.task("a"), then="die", inline=inline).told() == ["a"]
    assert job.ways("a") == ways
    assert job.runs("handler")[0] == {"is_sent": False}
