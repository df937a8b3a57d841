import pytest

from benchmarks import chart, page
from benchmarks.__main__ import PUBLISHED
from benchmarks.measures import TABLES, Measure, Target
from benchmarks.plan import SUITES
from benchmarks.results import Results
from benchmarks.runner import ROOT

DOCS = ROOT / "docs"
OLD, NEW = {"digest": "a", "commit": "1111111"}, {"digest": "b", "commit": "2222222"}
DRAIN = Measure("Drain", "sagas.drain", "noop.drain", Target(8))
UNMEASURED = ["Drain", "not measured", "", "", "≥8"]


@pytest.fixture
def earlier(tmp_path):
    results = Results(tmp_path / "results.json", OLD)
    for rate in (1200.4, 900, 5000):
        cpu = {"drain_worker_us": 200, "drain_database_us": 90, "drain_sender_us": 50}
        results.record("sagas", {"drain": rate, **cpu})
    results.record("noop", {"drain": 300})
    return results


def test_the_performance_page_shows_the_saved_results():
    results = Results(PUBLISHED)
    text = (DOCS / "performance.md").read_text(encoding="utf-8")

    assert page.filled(text, results) == text
    assert chart.draw(results) == (DOCS / "performance.svg").read_text(encoding="utf-8")
    assert all(page.table(results, name) in text for name in TABLES)


def test_a_row_has_the_median_its_cpu_time_and_the_verdict(earlier):
    saved = Results(earlier.path)

    assert page.row(saved, DRAIN) == ["Drain", "1,200/s (0.29)", "300/s", "4", "≥8 **missed**"]
    assert page.row(saved, DRAIN._replace(target=Target(4)))[-1] == "≥4 met"
    assert page.row(saved, DRAIN._replace(target=Target(most=4)))[-1] == "≤4 **missed**"
    assert "0 met, **1 missed** and" in page.summary(saved)
    assert "1,200/s" in chart.draw(saved)


def test_a_figure_of_older_code_is_not_shown(earlier):
    later = Results(earlier.path, NEW)

    assert page.row(later, DRAIN) == UNMEASURED
    assert "1,200" not in chart.draw(later)
    assert "2222222 has 0 met, **0 missed**" in page.summary(later)


def test_figures_of_different_runs_are_not_compared(earlier):
    Results(earlier.path, OLD).record("sagas", {"drain": 2})
    later = Results(earlier.path)

    assert later.cases == {"sagas": [{"drain": 2}], "noop": [{"drain": 300}]}
    assert page.row(later, DRAIN) == UNMEASURED
    assert "300/s" not in chart.draw(later)


def test_one_repeat_over_a_limit_misses_the_target():
    results = Results(None)
    for over in (0, 1, 0):
        results.record("limit", {"over_limit": over})

    assert page.judged(results, Measure("", "limit.over_limit", None, Target(most=0))) == (1, False)


def test_each_row_can_be_measured_by_one_suite():
    suites = [{case.name for case in cases} for cases in SUITES.values()]
    for measure in (each for measures in TABLES.values() for each in measures):
        cases = {name.split(".")[0] for name in (measure.ours, measure.other) if name}

        assert any(cases <= suite for suite in suites), measure.label


def test_a_figure_is_shown_the_same_before_and_after_it_is_saved(tmp_path):
    results, time = Results(tmp_path / "results.json", NEW), Measure("Find", "sagas.find_ms")
    results.record("sagas", {"find_ms": 1.7752})

    assert page.row(results, time) == page.row(Results(results.path), time)
