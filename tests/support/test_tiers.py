import pytest

from tests.support.servers import SERVERS, variable
from tests.support.site import ROOT
from tests.support.tiers import FIRST_TIER

TESTS = """
from tests.support.servers import server_url

def test_plain():
    assert True

def test_with_a_server():
    assert server_url("redis")
"""


@pytest.mark.parametrize("pattern", FIRST_TIER)
def test_each_pattern_names_files_that_exist(pattern):
    assert list(ROOT.glob(f"{pattern.partition('::')[0]}*"))


@pytest.mark.parametrize(
    ("options", "outcomes"),
    [
        (["--tier=fast"], {"passed": 1, "skipped": 1}),
        (["--tier=usual"], {"passed": 4}),
        (["--tier=ci"], {"passed": 6, "deselected": 1}),
        ([], {"passed": 7}),
    ],
)
def test_each_tier_adds_tests_and_the_fast_one_uses_no_server(
    pytester, monkeypatch, options, outcomes
):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    for name in ("CI", *map(variable, SERVERS)):
        monkeypatch.setenv(name, "true")
    folders = ("engine", "workers", "faults")
    pytester.makepyfile(**{f"tests/{folder}/test_in_{folder}": TESTS for folder in folders})
    pytester.makepyfile(**{"tests/faults/test_bad_neighbours": "def test_on_mariadb(): pass"})

    pytester.runpytest_inprocess("-p", "tests.support.tiers", *options).assert_outcomes(**outcomes)
