"""Fills the parts of docs/performance.md that are between pairs of comments, from the results."""

import re
import statistics
from pathlib import Path

from benchmarks import chart
from benchmarks.measures import HEADLINE, HEADLINE_COLUMNS, TABLES, Measure, Table
from benchmarks.results import Results

_UNMEASURED = "not measured"


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _spread(values: list[float]) -> str:
    low, high = number(min(values)), number(max(values))
    return f" ({low} to {high})" if len(values) > 1 else ""


def _cell(results: Results, name: str, unit: str) -> str:
    cpu = results.cpu_ms(name) if unit == "/s" else None
    return number(results.median(name)) + unit + (f" [{number(cpu)}]" if cpu else "")


def _each_repeat(results: Results, measure: Measure) -> list[float]:
    """The row's ratio, or its only figure, in each repeat."""
    ours = results.values(measure.ours)
    if measure.other is None:
        return ours
    return [a / b for a, b in zip(ours, results.values(measure.other), strict=False)]


def judged(results: Results, measure: Measure) -> tuple[float, bool | None] | None:
    """The row's median ratio or count, and whether it meets its target. None if not measured."""
    if not (values := _each_repeat(results, measure)):
        return None
    # One repeat over a limit is enough to miss a target of none.
    is_strict = measure.target and measure.target.most == 0
    value = max(values) if is_strict else statistics.median(values)
    return value, measure.target.is_met(value) if measure.target else None


def row(results: Results, measure: Measure, shown: frozenset[str] = frozenset()) -> list[str]:
    """The figures named in `shown` are in an earlier row."""
    if (found := judged(results, measure)) is None:
        return [measure.label, _UNMEASURED, "", "", str(measure.target or "")]
    value, is_met = found
    verdict = f"{measure.target} {'met' if is_met else '**missed**'}" if measure.target else ""
    spread = _spread(_each_repeat(results, measure))
    if measure.other is None:
        return [measure.label, number(value) + measure.unit + spread, "", "", verdict]
    ours, other = (
        "as above" if name in shown else _cell(results, name, measure.unit)
        for name in (measure.ours, measure.other)
    )
    return [measure.label, ours, other, number(value) + spread, verdict]


def _markdown(rows: list[list[str]]) -> str:
    return "".join(f"| {' | '.join(cells)} |\n" for cells in rows)


def table(results: Results, shape: Table) -> str:
    rows = [["Measure", *shape.sides, "Ratio", "Target"], ["---", "--:", "--:", "--:", "---"]]
    shown: frozenset[str] = frozenset()
    for measure in shape.measures:
        rows.append(row(results, measure, shown))
        if judged(results, measure):
            shown |= {measure.ours, measure.other}
    used = [column for column in range(5) if column < 2 or _is_used(shape, column)]
    drawn = _markdown([[cells[column] for column in used] for cells in rows])
    return f"{drawn}\n{_source(results, shape.suite)}\n"


def _is_used(shape: Table, column: int) -> bool:
    return any(each.target if column == 4 else each.other for each in shape.measures)


def _source(results: Results, suite: str) -> str:
    command = f"`make bench ARGS={suite}`"
    if (run := results.suites.get(suite)) is None:
        return f"To measure this, run {command}."
    repeats = max(map(len, run["cases"].values()))
    runs = f"{repeats} runs" if repeats > 1 else "one run"
    return f"Measured at commit {run['commit']}, in {runs}, by {command}."


def summary(results: Results) -> str:
    aimed = [judged(results, m) for each in TABLES.values() for m in each.measures if m.target]
    met, missed = (sum(each[1] is wanted for each in aimed if each) for wanted in (True, False))
    unknown = f" Not measured: {aimed.count(None)}." if None in aimed else ""
    return f"The project has {len(aimed)} targets. Met: {met}. **Missed: {missed}.**{unknown}\n"


def machine(results: Results) -> str:
    suites: dict[str, list[str]] = {}
    for name, run in results.suites.items():
        suites.setdefault(run["machine"], []).append(f"`{name}`")
    if len(suites) > 1:
        return "".join(f"- {', '.join(names)}: {each}.\n" for each, names in suites.items())
    return f"The machine: {next(iter(suites), _UNMEASURED)}.\n"


def headline(results: Results) -> str:
    """The README's table."""
    rows = [["", *HEADLINE_COLUMNS], ["---", *["--:"] * len(HEADLINE_COLUMNS)]]

    def cell(case: str | None, figure: str, unit: str) -> str:
        if case is None:
            return ""
        median = results.median(f"{case}.{figure}")
        return _UNMEASURED if median is None else number(median) + unit

    for label, figure, unit, cases in HEADLINE:
        rows.append([label, *(cell(case, figure, unit) for case in cases)])
    return _markdown(rows)


def filled(text: str, results: Results) -> str:
    def part(at: re.Match) -> str:
        name = at[1]
        prose = {"summary": summary, "machine": machine}.get(name)
        drawn = prose(results) if prose else table(results, TABLES[name])
        return f"<!-- generated: {name} -->\n\n{drawn}\n<!-- end -->"

    return re.sub(r"<!-- generated: (\w+) -->\n.*?<!-- end -->", part, text, flags=re.DOTALL)


def redraw(results: Results, docs: Path) -> None:
    page = docs / "performance.md"
    page.write_text(filled(page.read_text(encoding="utf-8"), results), encoding="utf-8")
    (docs / "performance.svg").write_text(chart.draw(results), encoding="utf-8")
