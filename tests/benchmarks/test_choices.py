import pytest

from benchmarks import released
from benchmarks.__main__ import parse
from benchmarks.plan import COMPARISON, narrowed
from benchmarks.runner import Case


def test_one_workload_brings_only_what_it_depends_on():
    case = Case("sagas", "sagas", COMPARISON)

    assert narrowed(case, "drain").workloads == ["comparison.drain"]
    assert narrowed(case, "burst").workloads == ["comparison.end_to_end", "comparison.burst"]
    assert narrowed(case, "idle") is None


def test_a_partial_run_leaves_the_page_alone():
    assert parse([]).publish
    assert not parse(["--headline"]).publish
    assert not parse(["sagas", "--workload", "drain"]).publish


def test_a_clone_without_the_released_commit_is_told_how_to_get_it(tmp_path):
    with pytest.raises(released.MissingHistory, match="git fetch --unshallow"):
        released.unpack(tmp_path, commit="1" * 40)
