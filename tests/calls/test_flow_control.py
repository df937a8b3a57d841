"""Rates for shares, back-offs, priorities, and limits that are changed while they run."""

from datetime import timedelta

import pytest
import sqlalchemy as sa
from celery import Celery

from celery_sagas import BackOff, InvalidArgument, RetryPolicy, Sagas
from celery_sagas.limits.statements import LimitRows
from celery_sagas.tasks import admission
from celery_sagas.tasks import runs as task_runs
from tests.calls.parts import Begin, Do, calling, status, task


class Runs(list):
    """A stub that notes each run's argument and time, and raises what it was told to, once."""

    def __init__(self, h, after=0, **errors):
        self.h, self.began, self.errors = h, h.now, errors
        h.stub("fetch", returns=self, after=after)

    def __call__(self, *args):
        self.append((name := args[-1], (self.h.now - self.began).total_seconds()))
        if error := self.errors.pop(name, None):
            raise error
        return name

    def enqueue(self, *names, **options):
        """A name's first letter is its share."""
        with self.h._driver.paused():
            for name in names:
                self.h.sagas.enqueue(task("fetch", name), limit="crm", share=name[0], **options)
        self.h.run()


@pytest.fixture
def limited(harness):
    return lambda *code, **limit: harness(*code or [calling()], sagas_limits={"crm": limit})


def stored_shares(h):
    with h._runtime.connect() as store:
        return LimitRows(store.sql).all_shares("crm")


def test_each_share_has_its_own_rate_within_the_limits(limited):
    runs = Runs(h := limited(rate="1/s", rate_per_share="6/m"))
    runs.enqueue("a1", "a2", "a3", "b1", "b2"), h.advance(60)
    assert runs == [("a1", 0), ("b1", 1), ("a2", 10), ("b2", 11), ("a3", 20)]
    assert stored_shares(h) == {}


def test_a_shares_rate_is_remembered_while_nothing_waits(limited):
    runs = Runs(h := limited(rate_per_share="6/m"))
    runs.enqueue("a1"), h.advance(4), runs.enqueue("a2"), h.advance(60)
    assert runs == [("a1", 0), ("a2", 10)]


def test_tasks_that_piled_up_in_the_broker_do_not_start_in_a_burst(limited):
    h = limited(rate="2/s")
    for name in "abcdef":
        h.sagas.enqueue(task("fetch", name), limit="crm")
    h.advance(10)
    assert len(h.tasks) == 6
    runs = Runs(h)
    h.advance(10)
    assert [name for name, _ in runs] == list("abcdef")
    assert all(later - at >= 1 for (_, at), (_, later) in zip(runs, runs[2:], strict=False))


def test_a_task_that_never_starts_does_not_stop_a_rate(harness):
    h = harness(calling(), sagas_limits={"crm": {"rate": "1/s"}}, sagas_leased_queues="*")
    h.sagas.enqueue(task("unheard of"), limit="crm")
    runs = Runs(h)
    runs.enqueue("a1", "a2"), h.advance(31), h.run(), h.advance(5)
    assert [name for name, _ in runs] == ["a1", "a2"]


@pytest.mark.every_database
def test_every_kind_of_rerun_passes_the_rate(limited):
    app, times = Celery(set_as_current=False), []

    @app.task(name="own", bind=True, shared=False)
    def own(self):
        times.append(h.now)
        if self.request.retries < 2:
            raise self.retry()

    h = limited(rate="1/m")
    h.stub(own, returns=own), h.sagas.enqueue(own.s(), limit="crm"), h.advance(179)
    assert [(each - times[0]).total_seconds() for each in times] == [0, 60, 120]
    h.advance(1)
    runs = Runs(h, a1=ValueError())
    h.lose("fetch"), runs.enqueue("a1", retry=RetryPolicy(delay=0)), h.advance(600)
    assert runs == [("a1", 60), ("a1", 120)]


@pytest.mark.every_database
@pytest.mark.parametrize(("storable", "status"), [(True, "scheduled"), (False, "queued")])
def test_a_distant_retry_waits_in_the_database_only_with_its_options(limited, storable, status):
    h = limited(concurrency=1)
    h.sagas.enqueue(task("fetch", headers={"tenant": "acme"}, time_limit=5), limit="crm")
    first, address = h._recorder.calls.pop()
    h._recorder.unfinished.clear()
    run, wait = task_runs.Run(address, first.id, "token", "w"), timedelta(seconds=10)
    options = {"time_limit": 50, "headers": {"page": "2" if storable else object()}}
    task_runs.take(h._runtime, run, wait)
    task_runs.requeue(h._runtime, run, task_runs.NextRun(1, wait, b"[[], {}]", options=options))
    assert h.calls[0].status == status
    h.advance(10)
    again = [(each.options["time_limit"], each.headers) for each, _ in h._recorder.calls]
    assert again == [(50, {"tenant": "acme", "page": "2"})] * storable


@pytest.mark.parametrize(("everyone", "others_at"), [(False, 0), (True, 30)])
def test_a_back_off_holds_its_share_or_everyone_and_keeps_the_tasks_turn(
    limited, everyone, others_at
):
    runs = Runs(h := limited(concurrency=1), a1=BackOff(30, everyone=everyone))
    runs.enqueue("a1", "a2", "b1")
    [limit] = h.limits.list()
    held = limit if everyone else limit.shares[0]
    assert ((held.backed_off_until - h.now).total_seconds(), held.why) == (30, "backed off")
    h.advance(60)
    assert [each for each in runs if each[0] != "b1"] == [("a1", 0), ("a1", 30), ("a2", 30)]
    assert dict(runs)["b1"] == others_at


@pytest.mark.parametrize("seconds", [0, 0.01])
def test_a_back_off_lasts_at_least_a_second(limited, seconds):
    runs = Runs(h := limited(concurrency=1), a1=BackOff(seconds))
    runs.enqueue("a1"), h.advance(5)
    assert runs == [("a1", 0), ("a1", 1)]


def test_a_back_off_stops_tasks_that_are_already_in_the_broker(limited):
    runs = Runs(h := limited(concurrency=5), a1=BackOff(30))
    runs.enqueue("a1", "a2", "b1")
    h.advance(60)
    assert runs == [("a1", 0), ("b1", 0), ("a1", 30), ("a2", 30)]
    assert "fetch was not started" in h.timeline()


def test_a_back_off_spends_no_attempt_and_repeats_no_member_of_a_chain(limited):
    chain = task("fetch", "first") | task("fetch", "second")
    h = limited(saga := calling(chain, limit="crm", retry=RetryPolicy(attempts=1)), concurrency=1)
    runs = Runs(h, second=BackOff(5))
    h.send(Begin()), h.advance(60)
    assert runs == [("first", 0), ("second", 0), ("second", 5)]
    assert h.state(saga, "k").told == ["second"]


def test_an_abort_does_not_wait_for_a_back_off(limited):
    h = limited(saga := calling(task("fetch", "a1"), limit="crm"), concurrency=1)
    runs = Runs(h, after=10, a1=BackOff(3600))
    h.send(Begin()), h.advance(5), h.send(Do(what="abort")), h.advance(5)
    assert status(h, saga) == "aborted"
    h.advance(7200)
    assert len(runs) == 1


def test_a_back_off_with_no_limit_is_a_failure_that_says_so(limited):
    h = limited(saga := calling(task("fetch")), concurrency=1)
    h.stub("fetch", raises=BackOff(5)), h.send(Begin())
    assert "needs a limit=" in h.state(saga, "k").told[0]


@pytest.mark.parametrize("seconds", [-1, "30", None, float("nan"), 1e9])
def test_a_bad_back_off_is_refused(seconds):
    with pytest.raises(InvalidArgument):
        BackOff(seconds)


@pytest.mark.every_database
@pytest.mark.parametrize(
    ("broker", "order"),
    [("amqp://", ["9", "5a", "5b", "0"]), ("redis://", ["0", "5a", "5b", "9"])],
)
def test_priority_orders_a_share_as_the_broker_would(harness, broker, order):
    sagas = Sagas(Celery("shop", broker=broker, set_as_current=False))
    runs = Runs(h := harness(sagas, sagas_limits={"crm": {"concurrency": 1}}))
    with h.outage(1):
        for name in ("5a", "0", "9", "5b"):
            sagas.enqueue(task("fetch", name, priority=int(name[0])), limit="crm")
    assert [name for name, _ in runs] == order


def test_a_pause_holds_a_limit_or_one_share_until_each_is_resumed(limited):
    runs = Runs(h := limited(concurrency=5))
    h.limits.pause("crm", actor="ops", reason="outage"), h.limits.pause("crm", share="a")
    runs.enqueue("a1", "b1", "b2"), h.advance(10)
    limit = h.limits.get("crm")
    assert (limit.waiting, limit.why, limit.oldest_waiting) == (3, "paused", runs.began)
    assert (limit.paused.actor, limit.paused.reason) == ("ops", "outage")
    assert [(each.share, each.waiting) for each in limit.shares] == [("a", 1), ("b", 2)]
    h.limits.resume("crm"), h.advance(10), h.limits.resume("crm", share="a")
    assert runs == [("b1", 10), ("b2", 10), ("a1", 20)]
    assert stored_shares(h) == {}


def test_a_pause_reaches_tasks_in_the_broker_and_resume_ends_a_back_off(limited):
    h = limited(concurrency=5)
    h.sagas.enqueue(task("fetch", "a1"), limit="crm", share="a"), h.limits.pause("crm", share="a")
    runs = Runs(h, a1=BackOff(3600))
    h.advance(10), h.limits.resume("crm", share="a")
    h.advance(10), h.limits.resume("crm", share="a")
    assert runs == [("a1", 10), ("a1", 20)]


@pytest.mark.every_database
def test_a_change_applies_at_once_is_signed_and_can_be_reset(limited):
    runs = Runs(h := limited(rate_per_share="1/h", concurrency=9))
    runs.enqueue("a1", "a2", "a3", "a4"), h.advance(10)
    h.limits.set("crm", rate_per_share="1/m", concurrency=None, actor="ops"), h.advance(110)
    limit = h.limits.get("crm")
    assert (limit.ceilings, limit.changed.actor) == ({"rate_per_share": 1 / 60}, "ops")
    assert (limit.replaced, limit.why) == ({"concurrency": 9, "rate_per_share": 1 / 3600}, "rate")
    h.limits.reset("crm", reason="over"), h.advance(7200)
    assert [at for _, at in runs] == [0, 60, 120, 3720]
    history = [(each.event, each.actor, each.reason) for each in h.limits.history("crm")]
    assert history == [("limit set", "ops", None), ("limit reset", None, "over")]


def test_a_deploy_that_raises_a_ceiling_wakes_the_full_shares(harness):
    old = harness(calling(), sagas_limits={"crm": {"concurrency_per_share": 1}})
    Runs(old, after=3600).enqueue("a1", "a2")
    same = {"sagas_endpoint": old.sagas.settings.endpoint, "now": old.now}
    new = harness(calling(), sagas_limits={"crm": {"concurrency_per_share": 2}}, **same)
    new.run()
    assert [each.args for each in new.tasks] == [("a2",)]


@pytest.mark.parametrize(
    ("name", "values", "text"),
    [
        ("crn", {"rate": 1}, 'Did you mean "crm"'),
        ("crm", {}, "at least one"),
        ("crm", {"rate": "fast"}, "rate: 'fast' is not a rate"),
        ("crm", {"concurrency": 0}, "concurrency: "),
    ],
)
def test_a_bad_change_is_refused(limited, name, values, text):
    h = limited(concurrency=1)
    with pytest.raises(InvalidArgument, match=text):
        h.limits.set(name, **values)
    assert h.limits.history("crm") == []


@pytest.mark.every_database
def test_full_shares_cost_nothing_when_idle_or_when_another_is_served(limited, monkeypatch):
    h, statements, costs = limited(concurrency_per_share=1), [], []
    dialect = h._runtime.database.dialect
    ask = dialect.ask

    def counted(self, statement, /, **parameters):
        statements.append(statement)
        return ask(self, statement, **parameters)

    monkeypatch.setattr(dialect, "ask", counted)
    for shares in range(2), range(2, 12):
        with h._driver.paused():
            for share in [*shares, *shares]:
                h.sagas.enqueue(task("fetch"), limit="crm", share=share)
            admission.admit(h._runtime)
            statements.clear()
            assert admission.admit(h._runtime) == (0, None)
            h.sagas.enqueue(task("fetch"), limit="crm", share=f"new {shares}")
            assert admission.admit(h._runtime).placed == 1
            costs.append(sum(isinstance(each, sa.Select) for each in statements))
    assert costs[0] == costs[1] > 0
