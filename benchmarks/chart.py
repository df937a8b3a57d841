"""The performance page's chart: a group of bars for each workload, as SVG."""

from benchmarks.results import Results

SYSTEMS = {
    "sagas": ("celery-sagas", "#1b7f4b"),
    "released": ("celery-sagas 0.1.0", "#8fc3a6"),
    "noop": ("No-op Celery tasks", "#8a939b"),
    "by_hand": ("Celery and SQLAlchemy by hand", "#d08a1d"),
    "dbos": ("DBOS", "#3f72b5"),
}
WORKLOADS = {"drain": "Drain", "burst": "Burst", "hot_key": "Hot key", "end_to_end": "End to end"}
WIDTH, LEFT, LONGEST, ROW, TOP = 760, 310, 330, 20, 44
GROUP = ROW * (len(SYSTEMS) + 1)


def _text(x: float, y: float, words: str, style: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" {style}>{words}</text>'


def _bar(results: Results, case: str, workload: str, y: int, unit: float) -> list[str]:
    median, values = results.median(case, workload), results.values(case, workload)
    low, high = LEFT + min(values) * unit, LEFT + max(values) * unit
    cpu, colour = results.cpu_ms(case, workload), SYSTEMS[case][1]
    return [
        f'<rect x="{LEFT}" y="{y}" width="{median * unit:.1f}" height="16" fill="{colour}"/>',
        f'<path d="M{low:.1f} {y + 8}H{high:.1f}" stroke="#222"/>',
        _text(high + 6, y + 12, f"{median:,.0f}/s" + (f" ({cpu:.2f})" if cpu else "")),
    ]


def _shown(results: Results) -> list[str]:
    """The systems that ran beside the current code."""
    if "sagas" not in results.runs or not results.is_current("sagas"):
        return []
    return [case for case in SYSTEMS if results.runs.get(case) == results.runs["sagas"]]


def draw(results: Results) -> str:
    shown = _shown(results)
    rates = [rate for case in shown for w in WORKLOADS for rate in results.values(case, w)]
    unit = LONGEST / max(rates, default=1)
    height = TOP + GROUP * len(WORKLOADS)
    title = "Messages a second (CPU ms a message). Bars are medians, and lines are ranges."
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {height}" role="img"'
        ' font-family="sans-serif" font-size="13" fill="#222">',
        f"<title>{title}</title>",
        f'<rect width="{WIDTH}" height="{height}" fill="#fff"/>',
        _text(12, 24, title, 'font-size="15"'),
    ]
    for group, (workload, name) in enumerate(WORKLOADS.items()):
        top = TOP + group * GROUP
        parts.append(_text(12, top + 12, name, 'font-weight="bold"'))
        for row, (case, (label, _)) in enumerate(SYSTEMS.items()):
            y = top + row * ROW
            parts.append(_text(LEFT - 8, y + 12, label, 'text-anchor="end"'))
            if case in shown and results.values(case, workload):
                parts += _bar(results, case, workload, y, unit)
            else:
                parts.append(_text(LEFT, y + 12, "not measured", 'font-style="italic"'))
    return "\n".join([*parts, "</svg>", ""])
