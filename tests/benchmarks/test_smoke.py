"""The benchmarks still run, and refuse a figure for work that was not done. Nothing is timed."""

import pytest

from benchmarks.plan import COMPARISON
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


def test_a_contender_that_skips_its_writes_gets_no_figure(capfd):
    # With an empty "effect" the run expects a row for each message, and the handlers write none.
    lazy = Case("lazy", "sagas", ["comparison.drain"], {"effect": "", "commit_patience": 0.5})

    with pytest.raises(TrialFailed):
        run_case(lazy, scale=0.001)

    assert "Gave up waiting for Stored(waiting=0, finished=2, written=4)" in capfd.readouterr().err
