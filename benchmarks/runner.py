"""Runs one case in fresh processes, on a database and queues of its own."""

import json
import subprocess
import sys
import tempfile
import uuid
from dataclasses import dataclass, field
from pathlib import Path

from benchmarks import released, servers
from benchmarks.trial import Trial

ROOT = Path(__file__).parent.parent
DBOS_PYTHON = ROOT / ".venv-dbos" / "bin" / "python"


@dataclass(frozen=True)
class Case:
    name: str
    contender: str
    workloads: list[str]
    options: dict = field(default_factory=dict)
    database: str = "postgresql"
    broker: str = "redis"
    kept: str | None = None
    """The name of a database that outlives the trial, because filling it takes minutes."""
    released: bool = False
    """Measure the released commit's `celery_sagas` in place of this tree's."""
    once: bool = False
    """Not repeated, as it is a series in itself or counts what does not depend on timing."""

    def missing_servers(self) -> list[str]:
        return [server for server in (self.database, self.broker) if not servers.url_of(server)]


class TrialFailed(Exception):
    pass


def run_case(case: Case, scale: float = 1.0) -> dict:
    name = case.kept or f"sagas_bench_{uuid.uuid4().hex[:10]}"
    python = DBOS_PYTHON if case.contender == "dbos_workflows" else sys.executable
    with tempfile.TemporaryDirectory(prefix="sagas-bench-") as folder:
        tree = released.unpack(Path(folder, "released"), "benchmarks") if case.released else ROOT
        trial = Trial(
            name=name,
            contender=case.contender,
            workloads=case.workloads,
            database_url=servers.ensure_database(case.database, name, Path(folder)),
            broker_url=servers.url_of(case.broker),
            folder=folder,
            tree=str(tree),
            scale=scale,
            options=case.options,
        )
        try:
            command = [python, "-m", "benchmarks.bench"]
            if subprocess.run(command, cwd=tree, env=trial.environment()).returncode:
                raise TrialFailed(f"{case.name} failed, for the reason printed above.")
            return json.loads(Path(folder, "figures.json").read_text())
        finally:
            servers.delete_queues(case.broker, name)
            if not case.kept:
                servers.drop_database(case.database, name)
