"""The benchmarks still run, and refuse a figure for work that was not done. Nothing is timed."""

from dataclasses import replace

import pytest

from benchmarks.plan import BACKLOG, COMPARISON, SUITES
from benchmarks.runner import Case, TrialFailed, run_case
from tests.support.servers import server_url


@pytest.fixture(autouse=True)
def servers():
    server_url("postgresql")
    server_url("redis")


def test_the_comparison_yields_its_figures():
    figures = run_case(Case("sagas", "sagas", COMPARISON), scale=0.01)

    for name in ("send", "drain", "end_to_end", "burst", "hot_key", "late_p99_ms", "alert_p95_ms"):
        assert figures[name] > 0


@pytest.mark.parametrize("database", ["mysql", "sqlite"])
def test_a_backlog_is_measured_on_the_other_databases(database):
    if database != "sqlite":
        server_url(database)

    assert run_case(Case("other", "sagas", BACKLOG, database=database), scale=0.01)["backlog"] > 0


@pytest.mark.usefixtures("released_tree")
def test_the_proxy_counts_the_round_trips_that_the_release_is_known_to_make():
    [case] = (case for case in SUITES["comparison"] if case.name == "trips_released")

    figures = run_case(case, scale=0.01)

    assert figures["trips_to_start"] in (13, 14)
    assert figures["statements"] >= figures["trips_to_start"] + figures["trips_to_complete"]


def test_a_contender_that_skips_its_writes_gets_no_figure(capfd):
    # With an empty "effect" the run expects a row for each message, and the handlers write none.
    lazy = Case("lazy", "sagas", ["comparison.drain"], {"effect": "", "commit_patience": 0.5})

    with pytest.raises(TrialFailed):
        run_case(lazy, scale=0.001)

    assert "Gave up waiting for Stored(waiting=0, finished=2, written=4)" in capfd.readouterr().err


def test_the_proxy_sees_queries_for_a_called_task_and_none_for_an_ordinary_one():
    [case] = (case for case in SUITES["calls"] if case.name == "ordinary")

    figures = run_case(case, scale=0.01)

    assert figures["ordinary_task_queries"] == 0 < figures["called_task_queries"]


def test_a_queue_that_outlasts_many_leases_gains_no_copies():
    [case] = (case for case in SUITES["following"] if case.name == "long_queue")
    shortest_lease = case.options | {"settings": {"sagas_call_lease": 1}}

    figures = run_case(replace(case, options=shortest_lease), scale=0.01)

    assert figures["copies"] == 0 < figures["idle_behind_many"]


def test_enqueued_and_plain_tasks_both_get_a_rate_and_a_cpu_time():
    figures = run_case(Case("no_ops", "following", ["following.no_ops"]), scale=0.01)

    for name in ("send_delay", "send_enqueue", "run_delay", "run_enqueue"):
        assert figures[name] > 0 < figures[f"{name}_sender_us"]
