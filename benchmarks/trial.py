"""One contender on one database, described to its sender and its workers by the environment."""

import json
import os
from dataclasses import asdict, dataclass, field
from functools import cache
from pathlib import Path

ROOT = Path(__file__).parent.parent
VARIABLE = "SAGAS_BENCH_TRIAL"


@dataclass(frozen=True)
class Trial:
    name: str
    """Names the database and every queue, so that trials can share servers."""
    contender: str
    workloads: list[str]
    database_url: str
    broker_url: str
    result_backend_url: str
    folder: str
    scale: float = 1.0
    """Multiplies every count and duration."""
    options: dict = field(default_factory=dict)

    def environment(self) -> dict[str, str]:
        return {**os.environ, "PYTHONPATH": str(ROOT), VARIABLE: json.dumps(asdict(self))}


@cache
def current() -> Trial:
    return Trial(**json.loads(os.environ[VARIABLE]))
