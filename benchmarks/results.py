"""The results file: for each case, the figures of each repeat."""

import json
import statistics
from pathlib import Path


class Results:
    def __init__(self, path: Path | None) -> None:
        """With no path, nothing is read or saved."""
        self.path = path
        saved = json.loads(path.read_text()) if path and path.exists() else {}
        self.machine: dict[str, str] = saved.get("machine", {})
        self.cases: dict[str, list[dict]] = saved.get("cases", {})
        self._this_run: dict[str, list[dict]] = {}

    def record(self, case: str, figures: dict) -> None:
        """A case's first repeat replaces what an earlier run measured."""
        self.cases[case] = self._this_run.setdefault(case, [])
        self.cases[case].append(figures)
        if self.path is None:
            return
        saved = json.dumps({"machine": self.machine, "cases": self.cases})
        rounded = json.loads(saved, parse_float=lambda text: round(float(text), 2))
        self.path.write_text(json.dumps(rounded, indent=1) + "\n")

    def values(self, case: str, figure: str) -> list:
        return [repeat[figure] for repeat in self.cases.get(case, []) if figure in repeat]

    def median(self, case: str, figure: str) -> float | None:
        values = self.values(case, figure)
        return statistics.median(values) if values else None
