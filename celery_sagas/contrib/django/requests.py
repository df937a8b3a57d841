"""Knowing whether this thread is serving a request."""

import threading
from typing import Any

from django.core.signals import request_finished, request_started

_thread = threading.local()


def watch() -> None:
    request_started.connect(_note)
    request_finished.connect(_note)


def is_serving() -> bool:
    return getattr(_thread, "is_serving", False)


def _note(signal: Any, **_: Any) -> None:
    _thread.is_serving = signal is request_started
