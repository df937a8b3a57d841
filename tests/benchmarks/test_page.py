import pytest

from benchmarks import chart, page
from benchmarks.__main__ import PUBLISHED
from benchmarks.measures import HEADLINE, TABLES, Measure, Target
from benchmarks.plan import SUITES
from benchmarks.results import Results
from benchmarks.trial import ROOT

DOCS = ROOT / "docs"
DRAIN = Measure("Drain", "sagas.drain", "noop.drain", Target(8))


@pytest.fixture
def earlier(tmp_path):
    results = Results(tmp_path / "results.json")
    cpu = {"drain_worker_us": 200, "drain_database_us": 90, "drain_sender_us": 50}
    cases = {
        "sagas": [{"drain": rate, **cpu} for rate in (1200.4, 900, 5000)],
        "noop": [{"drain": rate} for rate in (400, 300, 500)],
        "inline": [{"warm": rate} for rate in (70, 77, 80)],
        "ordinary": [{"warm": 22}] * 3,
        "chain": [{"warm": 99}] * 3,
    }
    results.record("calls", "1111111", "A laptop", cases)
    return results


def test_the_performance_page_shows_the_saved_results():
    results = Results(PUBLISHED)
    text = (DOCS / "performance.md").read_text(encoding="utf-8")

    assert page.filled(text, results) == text
    assert chart.draw(results) == (DOCS / "performance.svg").read_text(encoding="utf-8")
    assert all(page.table(results, table) in text for table in TABLES.values())


def test_a_row_has_the_medians_the_spread_of_the_paired_ratios_and_the_verdict(earlier):
    saved = Results(earlier.path)
    figures = ["1,200/s [0.29]", "400/s", "3 (3 to 10)"]

    assert page.row(saved, DRAIN) == ["Drain", *figures, "≥8 **missed**"]
    assert page.row(saved, DRAIN._replace(target=Target(3)))[-1] == "≥3 met"
    assert page.row(saved, DRAIN._replace(target=Target(most=3)))[-1] == "≤3 **missed**"
    assert "Met: 0. **Missed: 3.** Not measured:" in page.summary(saved)


def test_each_comparison_of_five_calls_with_a_chain_or_dbos_steps_has_a_target():
    unaimed = [each.other for each in TABLES["calls"].measures if not each.target]

    assert unaimed == ["dbos.five_queued"]


def test_a_table_gives_a_figure_once(earlier):
    drawn = page.table(earlier, TABLES["calls"])

    assert drawn.count("99/s") == 1
    assert "| 22/s | as above | 0.222 " in drawn


def test_the_chart_has_a_bar_for_each_system_that_was_measured(earlier):
    assert chart.draw(earlier).count('height="16"') == 3
    assert chart.draw(Results()).count('height="16"') == 0


def test_the_headline_shows_workflows_of_calls_that_lose(earlier):
    assert "| Workflows of five ordinary calls | 22/s | 99/s |" in page.headline(earlier)


def test_a_suite_outlives_another_suites_run_at_a_later_commit(earlier):
    began_before = Results(earlier.path)
    earlier.record("soak", "2222222", "A laptop", {"soak_hour": [{"completed": 36_000}]})
    began_before.record("apps", "3333333", "A server", {"django": [{"drain": 1}]})
    saved = Results(earlier.path)

    assert "commit 1111111, in 3 runs" in page.table(saved, TABLES["backlog"])
    assert "| 36,000 |" in page.table(saved, TABLES["soak_totals"])
    assert "commit 2222222, in one run" in page.table(saved, TABLES["soak_totals"])
    assert page.machine(saved) == "- `calls`, `soak`: A laptop.\n- `apps`: A server.\n"


def test_figures_of_different_runs_are_not_compared(earlier):
    Results(earlier.path).record("calls", "1111111", "A laptop", {"sagas": [{"drain": 2}]})

    assert page.row(Results(earlier.path), DRAIN) == ["Drain", "not measured", "", "", "≥8"]


def test_one_repeat_over_a_limit_misses_the_target():
    results = Results()
    results.record("limits", "", "", {"limit": [{"over_limit": over} for over in (0, 1, 0)]})

    assert page.judged(results, Measure("", "limit.over_limit", None, Target(most=0))) == (1, False)


@pytest.mark.parametrize("suite", sorted(SUITES.keys() - {"probes"}))
def test_a_suite_runs_just_the_cases_that_its_tables_show(suite):
    measures = [m for table in TABLES.values() if table.suite == suite for m in table.measures]
    shown = {name.split(".")[0] for m in measures for name in (m.ours, m.other) if name}

    assert shown == {case.name for case in SUITES[suite]}


def test_no_two_cases_or_suites_have_one_name():
    cases = [case.name for cases in SUITES.values() for case in cases]

    assert len({*cases, *SUITES}) == len(cases) + len(SUITES)


def test_the_page_has_each_figure_of_the_headline():
    shown = {name for t in TABLES.values() for m in t.measures for name in (m.ours, m.other)}

    assert {f"{c}.{figure}" for _, figure, _, cases in HEADLINE for c in cases if c} <= shown


def test_a_figure_is_shown_the_same_before_and_after_it_is_saved(tmp_path):
    results, time = Results(tmp_path / "results.json"), Measure("Find", "sagas.find_ms")
    results.record("calls", "", "", {"sagas": [{"find_ms": 1.7752}]})

    assert page.row(results, time) == page.row(Results(results.path), time)
