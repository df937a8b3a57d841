"""Fills the parts of docs/performance.md that are between pairs of comments, from the results."""

import re
from pathlib import Path

from benchmarks import chart
from benchmarks.measures import TABLES, Measure
from benchmarks.results import Results

_HEAD = ["Measure", "Result", "Against", "Ratio", "Target"]


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _cell(results: Results, name: str, unit: str) -> str:
    case, figure = name.split(".")
    cpu = results.cpu_ms(case, figure) if unit == "/s" else None
    return number(results.median(case, figure)) + unit + (f" ({cpu:.2f})" if cpu else "")


def judged(results: Results, measure: Measure) -> tuple[float, bool | None] | None:
    """The row's ratio or count, and whether it meets its target.

    None unless the current code was measured, and both sides in one run.
    """
    sides = [name.split(".") for name in (measure.ours, measure.other) if name]
    values = [results.median(*side) for side in sides]
    if None in values or not all(results.is_current(case) for case, _ in sides):
        return None
    if len({results.runs[case]["began"] for case, _ in sides}) > 1:
        return None
    # One repeat over a limit is enough to miss a target of none.
    if measure.target and measure.target.most == 0:
        values = [max(results.values(*sides[0]))]
    value = values[0] / values[1] if measure.other else values[0]
    return value, measure.target.is_met(value) if measure.target else None


def row(results: Results, measure: Measure, *, repeats: bool = False) -> list[str]:
    """It `repeats` the figure of the row above it."""
    if (found := judged(results, measure)) is None:
        return [measure.label, "not measured", "", "", str(measure.target or "")]
    value, is_met = found
    verdict = f"{measure.target} {'met' if is_met else '**missed**'}" if measure.target else ""
    if measure.other is None:
        return [measure.label, number(value) + measure.unit, "", "", verdict]
    ours, other = (_cell(results, name, measure.unit) for name in (measure.ours, measure.other))
    return [measure.label, "same" if repeats else ours, other, number(value), verdict]


def table(results: Results, name: str) -> str:
    rows, above = [_HEAD, ["---", "--:", "--:", "--:", "---"]], None
    for measure in TABLES[name]:
        rows.append(row(results, measure, repeats=measure.ours == above))
        above = measure.ours if judged(results, measure) else None
    return "".join(f"| {' | '.join(cells)} |\n" for cells in rows)


def summary(results: Results) -> str:
    aimed = [judged(results, m) for measures in TABLES.values() for m in measures if m.target]
    met, missed = (sum(each[1] is wanted for each in aimed if each) for wanted in (True, False))
    unknown = f" and {aimed.count(None)} not measured" if None in aimed else ""
    return (
        f"Of {len(aimed)} targets, commit {results.code['commit']} has {met} met"
        f"{',' if unknown else ' and'} **{missed} missed**{unknown}.\n"
    )


def machine(results: Results) -> str:
    current = filter(results.is_current, results.runs)
    repeats = max((len(results.cases[case]) for case in current), default=1)
    figures = f"medians of up to {repeats} runs" if repeats > 1 else "from one run"
    return (
        f"Everything shares {results.machine['Machine']}, with Python {results.machine['Python']}, "
        f"Redis and PostgreSQL ({results.machine['PostgreSQL']}). Figures are {figures}.\n"
    )


def filled(text: str, results: Results) -> str:
    def part(at: re.Match) -> str:
        name = at[1]
        prose = {"summary": summary, "machine": machine}.get(name)
        drawn = prose(results) if prose else table(results, name)
        return f"<!-- generated: {name} -->\n\n{drawn}\n<!-- end -->"

    return re.sub(r"<!-- generated: (\w+) -->\n.*?<!-- end -->", part, text, flags=re.DOTALL)


def redraw(results: Results, docs: Path) -> None:
    page = docs / "performance.md"
    page.write_text(filled(page.read_text(encoding="utf-8"), results), encoding="utf-8")
    (docs / "performance.svg").write_text(chart.draw(results), encoding="utf-8")
