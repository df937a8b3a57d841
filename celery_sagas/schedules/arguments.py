"""A stored signature's arguments, as text for operators. Nothing is unpickled to show them."""

import json
from collections.abc import Iterator
from typing import Any

from celery_sagas.operations.passwords import masked


def calls_in(body: bytes) -> str:
    """Return a line such as ``report(7, tenant='acme')`` for each task of the signature."""
    try:
        return masked("\n".join(_calls(json.loads(body))))
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError):
        return "The stored signature cannot be read."


def _calls(signature: Any) -> Iterator[str]:
    args, kwargs = signature.get("args") or (), signature.get("kwargs") or {}
    if signature.get("subtask_type") in ("chain", "group", "chord"):
        for inner in map(kwargs.get, ("tasks", "header", "body")):
            for part in [inner] if isinstance(inner, dict) else inner or ():
                yield from _calls(part)
        return
    # As in Celery's own logs, these two options stand in for arguments that are secret.
    options = signature.get("options") or {}
    options = options | (options.get("headers") or {})
    parts = (
        options.get("argsrepr") or ", ".join(map(repr, args)),
        options.get("kwargsrepr") or ", ".join(f"{k}={v!r}" for k, v in kwargs.items()),
    )
    yield f"{signature['task']}({', '.join(filter(None, parts))})"
