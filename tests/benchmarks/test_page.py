from benchmarks import chart, page
from benchmarks.__main__ import PUBLISHED
from benchmarks.results import Results
from benchmarks.runner import ROOT

DOCS = ROOT / "docs"


def test_the_performance_page_shows_the_saved_results():
    results = Results(PUBLISHED)
    text = (DOCS / "performance.md").read_text(encoding="utf-8")

    assert page.filled(text, results) == text
    assert chart.draw(results) == (DOCS / "performance.svg").read_text(encoding="utf-8")


def test_a_figure_is_the_median_and_range_of_its_repeats(tmp_path):
    results = Results(tmp_path / "results.json")
    for rate in (1200.4, 900, 5000):
        results.record("sagas", {"drain": rate})
    results.record("noop", {"drain": 300})

    saved = Results(results.path)

    assert page.cell(saved, "sagas.drain") == "1,200 (900 to 5,000)"
    assert page.times(page.ratio(saved, "sagas.drain", "noop.drain")) == "4.0"
    assert page.times(page.ratio(saved, "sagas.drain", "dbos.drain")) == "not run"


def test_the_headline_sets_each_version_against_no_op_tasks():
    results = Results(None)
    results.record("noop", {"hot_key": 100})
    results.record("released", {"hot_key": 150})
    costs = {"hot_key_worker_us": 200, "hot_key_sender_us": 50, "hot_key_database_us": 90}
    results.record("sagas", {"hot_key": 400, **costs})

    assert list(filter(page.was_run, page.headline(results)))[1:] == [["Hot key", "1.50", "4.0"]]
    assert ["Hot key", "This code", "400", "250", "90"] in page.cpu(results)


def test_a_new_run_replaces_only_the_cases_it_measures(tmp_path):
    earlier = Results(tmp_path / "results.json")
    for case in ("sagas", "sagas", "noop"):
        earlier.record(case, {"drain": 1})

    Results(earlier.path).record("sagas", {"drain": 2})

    assert Results(earlier.path).cases == {"sagas": [{"drain": 2}], "noop": [{"drain": 1}]}
