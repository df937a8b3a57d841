"""The performance page's chart: a group of bars for each workload, as SVG."""

from benchmarks.results import Results

CONTENDERS = {
    "sagas": ("celery-sagas", "#1b7f4b"),
    "noop": ("No-op Celery tasks", "#8a939b"),
    "by_hand": ("Celery and SQLAlchemy by hand", "#d08a1d"),
    "dbos": ("DBOS", "#3f72b5"),
}
WORKLOADS = {"drain": "Drain", "burst": "Burst", "end_to_end": "End to end", "hot_key": "Hot key"}
WIDTH, LEFT, LONGEST, ROW, TOP = 760, 310, 390, 20, 44
GROUP = ROW * (len(CONTENDERS) + 1)


def _text(x: float, y: float, words: str, style: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" {style}>{words}</text>'


def _bar(y: int, case: str, median: float, values: list[float], unit: float) -> list[str]:
    label, colour = CONTENDERS[case]
    low, high = LEFT + min(values) * unit, LEFT + max(values) * unit
    return [
        _text(LEFT - 8, y + 12, label, 'text-anchor="end"'),
        f'<rect x="{LEFT}" y="{y}" width="{median * unit:.1f}" height="16" fill="{colour}"/>',
        f'<path d="M{low:.1f} {y + 8}H{high:.1f}" stroke="#222"/>',
        _text(high + 6, y + 12, f"{median:,.0f}"),
    ]


def draw(results: Results) -> str:
    rates = [rate for c in CONTENDERS for w in WORKLOADS for rate in results.values(c, w)]
    unit = LONGEST / max(rates, default=1)
    height = TOP + GROUP * len(WORKLOADS)
    title = "Messages a second: bars are medians, lines are ranges"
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
        for row, case in enumerate(CONTENDERS):
            if values := results.values(case, workload):
                parts += _bar(top + row * ROW, case, results.median(case, workload), values, unit)
    return "\n".join([*parts, "</svg>", ""])
