"""The benchmarks still run, and refuse a figure for work that was not done. Nothing is timed."""

from dataclasses import replace

import pytest

from benchmarks import servers as bench_servers
from benchmarks.measures import TABLES
from benchmarks.plan import BACKLOG, DRAIN, LATENESS, RATES, SUITES
from benchmarks.runner import Case, TrialFailed, run_case
from tests.support.servers import server_url


@pytest.fixture(autouse=True)
def servers():
    server_url("postgresql")
    server_url("redis")


def named(name):
    [case] = (case for cases in SUITES.values() for case in cases if case.name == name)
    return case


def shown_figures(case):
    names = (name for t in TABLES.values() for m in t.measures for name in (m.ours, m.other))
    return {name.split(".")[1] for name in names if name and name.startswith(f"{case}.")}


@pytest.mark.parametrize("name", ["chain", "rabbitmq_chain"])
def test_five_calls_yield_the_figures_that_the_page_shows(name):
    server_url(named(name).broker)

    figures = run_case(named(name), scale=0.01)

    assert {"cold", "warm", "alone"} <= shown_figures(name) <= figures.keys()


def test_ordinary_calls_go_through_the_broker_and_inline_calls_do_not():
    ordinary, inline = (run_case(named(name), scale=0.01) for name in ("ordinary", "inline"))

    assert shown_figures("inline") <= inline.keys() & ordinary.keys()
    assert inline["warm_by_broker_percent"] < 100 <= ordinary["warm_by_broker_percent"]


def test_a_short_soak_completes_its_workflows_and_yields_the_figures_that_the_page_shows():
    figures = run_case(named("soak_hour"), scale=0.0001)

    assert shown_figures("soak_hour") <= figures.keys()
    assert figures["completed"] == 24
    assert figures["last_all_mb"] > figures["first_all_mb"]


def test_the_benchmarks_own_postgresql_has_autovacuum_and_fsync_on():
    with bench_servers.own_postgresql():
        assert bench_servers.url_of("postgresql") != server_url("postgresql")
        settings = bench_servers.postgresql_settings()

    assert settings["autovacuum"] == settings["fsync"] == "on"


def test_the_comparison_yields_its_figures():
    figures = run_case(Case("sagas", "sagas", DRAIN + RATES + LATENESS), scale=0.01)

    for name in ("send", "drain", "end_to_end", "burst", "hot_key", "late_p99_ms", "alert_p95_ms"):
        assert figures[name] > 0


@pytest.mark.parametrize("database", ["mysql", "sqlite"])
def test_a_backlog_is_measured_on_the_other_databases(database):
    if database != "sqlite":
        server_url(database)

    assert run_case(Case("other", "sagas", BACKLOG, database=database), scale=0.01)["backlog"] > 0


def test_the_proxy_counts_round_trips_apart_from_statements():
    figures = run_case(named("plain"), scale=0.01)

    assert 0 < figures["trips_to_start"] <= 6
    assert figures["statements"] > figures["trips_to_start"] + figures["trips_to_complete"]


def test_a_contender_that_skips_its_writes_gets_no_figure(capfd):
    # With an empty "effect" the run expects a row for each message, and the handlers write none.
    lazy = Case("lazy", "sagas", ["comparison.drain"], {"effect": "", "commit_patience": 0.5})

    with pytest.raises(TrialFailed):
        run_case(lazy, scale=0.001)

    assert "Gave up waiting for Stored(waiting=0, finished=2, written=4)" in capfd.readouterr().err


def test_the_proxy_sees_queries_for_a_called_task_and_none_for_an_ordinary_one():
    figures = run_case(named("uncalled"), scale=0.01)

    assert figures["ordinary_task_queries"] == 0 < figures["called_task_queries"]


def test_a_queue_that_outlasts_many_leases_gains_no_copies():
    case = named("long_queue")
    shortest_lease = case.options | {"settings": {"sagas_call_lease": 1}}

    figures = run_case(replace(case, options=shortest_lease), scale=0.01)

    assert figures["copies"] == 0 < figures["idle_behind_many"]


def test_enqueued_and_plain_tasks_both_get_a_rate_and_a_cpu_time():
    figures = run_case(Case("no_ops", "following", ["following.no_ops"]), scale=0.01)

    for name in ("send_delay", "send_enqueue", "run_delay", "run_enqueue"):
        assert figures[name] > 0 < figures[f"{name}_sender_us"]
