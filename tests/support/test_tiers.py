import pytest

from tests.support.servers import SERVERS, variable
from tests.support.site import ROOT
from tests.support.tiers import SLOW

TESTS = """
from tests.support.servers import server_url

def test_plain():
    assert True

def test_with_a_server():
    assert server_url("redis")
"""


@pytest.mark.parametrize("pattern", SLOW)
def test_each_pattern_names_files_that_exist(pattern):
    assert list(ROOT.glob(f"{pattern.partition('::')[0]}*"))


@pytest.mark.parametrize(
    ("options", "outcomes"),
    [
        (["--fast"], {"passed": 1, "skipped": 1}),
        ([], {"passed": 6}),
    ],
)
def test_a_fast_run_leaves_out_slow_tests_and_uses_no_server(
    pytester, monkeypatch, options, outcomes
):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    for name in ("CI", *map(variable, SERVERS)):
        monkeypatch.setenv(name, "true")
    folders = ("engine", "workers", "faults")
    pytester.makepyfile(**{f"tests/{folder}/test_in_{folder}": TESTS for folder in folders})

    pytester.runpytest_inprocess("-p", "tests.support.tiers", *options).assert_outcomes(**outcomes)
