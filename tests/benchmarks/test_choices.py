from benchmarks import __main__ as command
from benchmarks.__main__ import choose, may_publish, measure, parse
from benchmarks.plan import RATES, SUITES, narrowed
from benchmarks.runner import Case, TrialFailed

PAIR = [Case("a", "sagas", []), Case("b", "noop", [])]


def repeats_of(suite, count):
    return {case.name: [{}] * count for case in SUITES[suite]}


def test_one_workload_brings_only_what_it_depends_on():
    case = Case("sagas", "sagas", RATES)

    assert narrowed(case, "hot_key").workloads == ["comparison.hot_key"]
    assert narrowed(case, "burst").workloads == ["comparison.end_to_end", "comparison.burst"]
    assert narrowed(case, "idle") is None


def test_a_partial_run_leaves_the_page_alone():
    whole = repeats_of("calls", 3)

    assert may_publish("calls", whole, parse([]))
    assert not may_publish("calls", repeats_of("calls", 2), parse([]))
    assert not may_publish("calls", {"inline": whole["inline"]}, parse([]))
    assert not may_publish("probes", repeats_of("probes", 3), parse([]))
    for option in (["--scale", "0.5"], ["--workload", "drain"], ["--results", "other.json"]):
        assert not may_publish("calls", whole, parse(option))


def test_the_soak_runs_only_when_named_and_is_published_from_one_run(monkeypatch):
    monkeypatch.setattr(command, "can_run", lambda case: True)

    assert choose("soak", parse([])) == []
    assert choose("soak", parse(["soak"])) == SUITES["soak"]
    assert may_publish("soak", repeats_of("soak", 1), parse(["soak"]))


def test_the_sides_take_turns(monkeypatch):
    order = []
    monkeypatch.setattr(command, "run_case", lambda case, scale: order.append(case.name) or {})

    measure([*PAIR, Case("c", "sagas", [], once=True)], parse([]))

    assert "".join(order) == "abcabab"


def test_a_case_that_fails_once_has_no_figures(monkeypatch):
    order = []

    def run_case(case, scale):
        order.append(case.name)
        if order == ["a", "b", "a"]:
            raise TrialFailed("a failed")
        return {"rate": 1}

    monkeypatch.setattr(command, "run_case", run_case)

    assert measure(PAIR, parse([])) == {"b": [{"rate": 1}] * 3}
