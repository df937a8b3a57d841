"""The performance page's chart, as SVG: workflows of five calls, given to a running worker."""

from benchmarks.results import Results

SYSTEMS = {
    "inline": ("Workflow, inline calls", "#1b7f4b"),
    "ordinary": ("Workflow, ordinary calls", "#8fc3a6"),
    "chain": ("Celery chain", "#8a939b"),
    "dbos": ("DBOS steps", "#3f72b5"),
}
GROUPS = {"": "Empty tasks", "slow_": "20 ms tasks"}
WIDTH, LEFT, LONGEST, ROW, TOP = 760, 290, 440, 20, 44
GROUP = ROW * (len(SYSTEMS) + 1)
BOTTOM = TOP + GROUP * len(GROUPS) - ROW


def _text(x: float, y: float, words: str, style: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" {style}>{words}</text>'


def _bar(results: Results, name: str, colour: str, y: int, unit: float) -> list[str]:
    if not (values := results.values(name)):
        return [_text(LEFT + 4, y + 12, "not measured", 'font-style="italic"')]
    low, high = LEFT + min(values) * unit, LEFT + max(values) * unit
    width = results.median(name) * unit
    return [
        f'<rect x="{LEFT}" y="{y}" width="{width:.1f}" height="16" fill="{colour}"/>',
        f'<path d="M{low:.1f} {y + 8}H{high:.1f}" stroke="#222"/>',
    ]


def _axis(most: float, unit: float) -> list[str]:
    steps = (digit * 10**power for power in range(9) for digit in (1, 2, 5))
    step = next(step for step in steps if most / step <= 8)
    parts = []
    for rate in range(0, int(most) + 1, step):
        x = LEFT + rate * unit
        parts.append(f'<path d="M{x:.1f} {TOP - 4}V{BOTTOM}" stroke="#ddd"/>')
        parts.append(_text(x, BOTTOM + 16, str(rate), 'text-anchor="middle"'))
    return parts


def draw(results: Results) -> str:
    names = [f"{prefix}{case}.warm" for prefix in GROUPS for case in SYSTEMS]
    most = max((rate for name in names for rate in results.values(name)), default=0)
    unit, height = LONGEST / (most or 1), BOTTOM + 28
    title = "Workflows of five calls a second, warm. Bars are medians, and lines are ranges."
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {height}" role="img"'
        ' font-family="sans-serif" font-size="13" fill="#222">',
        f"<title>{title}</title>",
        f'<rect width="{WIDTH}" height="{height}" fill="#fff"/>',
        _text(12, 24, title, 'font-size="15"'),
        *_axis(most, unit),
    ]
    for group, (prefix, name) in enumerate(GROUPS.items()):
        top = TOP + group * GROUP
        parts.append(_text(12, top + 12, name, 'font-weight="bold"'))
        for row, (case, (label, colour)) in enumerate(SYSTEMS.items()):
            y = top + row * ROW
            parts.append(_text(LEFT - 8, y + 12, label, 'text-anchor="end"'))
            parts += _bar(results, f"{prefix}{case}.warm", colour, y, unit)
    return "\n".join([*parts, "</svg>", ""])
