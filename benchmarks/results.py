"""The results file: for each suite, its latest run, with the figures of each case's repeats."""

import json
import statistics
import subprocess
from pathlib import Path

from benchmarks.trial import ROOT


def this_commit() -> str:
    """The last commit that changed the package."""
    return _git("log", "-1", "--format=%h") + (
        " with changes" if _git("status", "--porcelain") else ""
    )


def _git(*command: str) -> str:
    return subprocess.check_output(["git", *command, "celery_sagas"], cwd=ROOT, text=True).strip()


class Results:
    def __init__(self, path: Path | None = None) -> None:
        """With no path, nothing is read or saved."""
        self.path = path
        self.suites: dict[str, dict] = self._saved()

    def _saved(self) -> dict[str, dict]:
        return json.loads(self.path.read_text()) if self.path and self.path.exists() else {}

    def record(self, suite: str, commit: str, machine: str, cases: dict[str, list[dict]]) -> None:
        """Replace one suite as a whole, so that the two sides of a ratio are always of one run."""
        # Rounded now, so that the page is drawn from the very figures that are saved.
        cases = json.loads(json.dumps(cases), parse_float=lambda text: round(float(text), 3))
        # Another suite may have been saved while this one ran.
        self.suites |= self._saved()
        self.suites[suite] = {"commit": commit, "machine": machine, "cases": cases}
        if self.path:
            self.path.write_text(json.dumps(self.suites, indent=1) + "\n")

    def values(self, name: str) -> list[float]:
        """One for each repeat, of a figure that is named like "sagas.drain"."""
        case, figure = name.split(".")
        repeats = (each for run in self.suites.values() for each in run["cases"].get(case, []))
        return [repeat[figure] for repeat in repeats if figure in repeat]

    def median(self, name: str) -> float | None:
        values = self.values(name)
        return statistics.median(values) if values else None

    def cpu_ms(self, name: str) -> float | None:
        """The CPU time that each unit of a rate took, in all the processes that worked on it."""
        # In these the sender has finished, and its process only watches the worker.
        watched = ("cold", "drain", "burst", "backlog", "five_", "fan_")
        is_watched = name.split(".")[1].startswith(watched)
        parts = ("worker", "database") if is_watched else ("worker", "database", "sender")
        used = [self.median(f"{name}_{part}_us") for part in parts]
        return None if None in used else sum(used) / 1000
