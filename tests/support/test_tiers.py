import pytest

from tests.support.servers import SERVERS, variable

TESTS = """
import pytest
from tests.support.servers import DATABASES_BY_MARKER, server_url

@pytest.fixture(params=DATABASES_BY_MARKER)
def url(request):
    return request.param

def test_behaviour(url):
    assert url

@pytest.mark.every_database
def test_sql(url):
    assert url

@pytest.mark.parametrize("url", ["mysql"], indirect=True)
def test_chosen(url):
    assert url

@pytest.mark.slow
def test_slow():
    assert True

def test_with_a_server():
    assert server_url("redis")
"""
ONE_TEST = "def test_it():\n    assert True"
BEHAVIOUR = ["behaviour[sqlite]"]
REPEATS = ["behaviour[postgresql]", "behaviour[mysql]"]
SQL = ["sql[sqlite]", "sql[postgresql]", "sql[mysql]", "chosen[mysql]"]


@pytest.fixture
def passed(pytester, monkeypatch):
    """`passed(*options)` runs pytest as CI would, and gives the tests that passed, in order."""
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    for name in ("CI", *map(variable, SERVERS)):
        monkeypatch.setenv(name, "true")

    def passed(*options):
        good, _, bad = pytester.inline_run("-p", "tests.support.tiers", *options).listoutcomes()
        assert bad == []
        return [report.nodeid.replace("::test_", " ") for report in good]

    return passed


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ([], [*BEHAVIOUR, *SQL, "slow", "with_a_server"]),
        (["--every-database"], [*BEHAVIOUR, *REPEATS, *SQL, "slow", "with_a_server"]),
        (["--fast"], [*BEHAVIOUR, *SQL]),
    ],
)
def test_markers_choose_the_tests_and_their_databases(pytester, passed, options, expected):
    pytester.makepyfile(test_all=TESTS)

    assert passed(*options) == [f"test_all.py {name}" for name in expected]


def test_a_conftests_marks_reach_the_tests_in_its_folder_and_below(pytester, passed):
    marks = "import pytest\npytestmark = [pytest.mark.slow, pytest.mark.starts_early(wave=1)]"
    pytester.makepyfile(**{"a/test_a": ONE_TEST, "b/conftest": marks, "b/c/test_c": ONE_TEST})

    assert passed() == ["b/c/test_c.py it", "a/test_a.py it"]
    assert passed("--fast") == passed("-m", "not slow") == ["a/test_a.py it"]


@pytest.mark.usefixtures("passed")
def test_a_missing_server_is_named_and_fails_only_in_ci(pytester, monkeypatch):
    pytester.makepyfile(test_all=TESTS)
    monkeypatch.delenv(variable("redis"))
    assert pytester.runpytest_inprocess("-p", "tests.support.tiers").parseoutcomes()["failed"] == 1

    monkeypatch.delenv("CI")
    result = pytester.runpytest_inprocess("-p", "tests.support.tiers")

    assert result.ret == 0
    result.stdout.fnmatch_lines(["*left out*", "    1  needs redis: set SAGAS_TEST_REDIS*"])
