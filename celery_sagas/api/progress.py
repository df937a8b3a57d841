"""What a running task has said of itself with ``update_state``."""

import json
from dataclasses import dataclass
from typing import Any

from pydantic_core import to_json

from celery_sagas.api.limits import check_size


@dataclass(frozen=True)
class Progress:
    """Holds the latest ``self.update_state(state=..., meta=...)`` of a task that is running."""

    task: str
    task_id: str
    state: str | None
    meta: Any = None
    """The task's ``meta``, as JSON values.

    It is None if it was too large, or was not fit for JSON.
    """


def dump(progress: Progress, max_bytes: int) -> bytes:
    """Return its stored form. Raises ``ValueError`` if it has none that fits."""
    stored = to_json(vars(progress), bytes_mode="base64", inf_nan_mode="null", fallback=repr)
    check_size("It", len(stored), max_bytes)
    # One statement reads for every watcher, so none may be stored that cannot be read.
    load(stored)
    return stored


def load(stored: bytes) -> Progress:
    return Progress(**json.loads(stored))
