"""The results file: for each case, the figures of each repeat, and the run that they came from."""

import hashlib
import json
import statistics
import subprocess
from datetime import datetime, timezone
from pathlib import Path

from benchmarks.released import ROOT


def this_code() -> dict[str, str]:
    """The package in this tree. Its digest also tells apart changes that are not committed."""
    digest = hashlib.sha256()
    for path in sorted((ROOT / "celery_sagas").rglob("*.py")):
        digest.update(path.read_bytes())
    commit = _git("log", "-1", "--format=%h")
    changes = " with changes" if _git("status", "--porcelain") else ""
    return {"digest": digest.hexdigest()[:12], "commit": commit + changes}


def _git(*command: str) -> str:
    return subprocess.check_output(["git", *command, "celery_sagas"], cwd=ROOT, text=True).strip()


class Results:
    def __init__(self, path: Path | None, code: dict[str, str] | None = None) -> None:
        """With no path, nothing is read or saved. `code` is the code that now counts as current."""
        self.path = path
        saved = json.loads(path.read_text()) if path and path.exists() else {}
        self.code: dict[str, str] = code or saved.get("code", {})
        self.machine: dict[str, str] = saved.get("machine", {})
        self.runs: dict[str, dict[str, str]] = saved.get("runs", {})
        self.cases: dict[str, list[dict]] = saved.get("cases", {})
        self._this_run: dict[str, list[dict]] = {}
        self._began = datetime.now(timezone.utc).isoformat()

    def record(self, case: str, figures: dict) -> None:
        """A case's first repeat replaces what an earlier run measured."""
        self.cases[case] = self._this_run.setdefault(case, [])
        # Rounded now, so that the page is drawn from the very figures that are saved.
        rounded = json.loads(json.dumps(figures), parse_float=lambda text: round(float(text), 3))
        self.cases[case].append(rounded)
        self.runs[case] = {"began": self._began, **self.code}
        self.save()

    def save(self) -> None:
        if self.path is None:
            return
        saved = {name: getattr(self, name) for name in ("code", "machine", "runs", "cases")}
        self.path.write_text(json.dumps(saved, indent=1) + "\n")

    def is_new(self, case: str) -> bool:
        return case in self._this_run

    def is_current(self, case: str) -> bool:
        return self.runs[case].get("digest") == self.code.get("digest")

    def values(self, case: str, figure: str) -> list:
        return [repeat[figure] for repeat in self.cases.get(case, []) if figure in repeat]

    def median(self, case: str, figure: str) -> float | None:
        values = self.values(case, figure)
        return statistics.median(values) if values else None

    def cpu_ms(self, case: str, figure: str) -> float | None:
        """The CPU time that each unit of a rate took, in all the processes that worked on it."""
        # In these the sender has finished, and its process only watches the worker.
        watched = figure.startswith(("drain", "burst", "backlog", "five_", "fan_"))
        parts = ("worker", "database") if watched else ("worker", "database", "sender")
        used = [self.median(case, f"{figure}_{part}_us") for part in parts]
        return None if None in used else sum(used) / 1000
