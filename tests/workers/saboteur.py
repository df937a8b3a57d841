"""`celery worker --include=tests.workers.saboteur` goes wrong while serving a satellite request."""

import os
import signal
import threading

from celery_sagas.engine import crash

ARGS = ["--include=tests.workers.saboteur"]

committing = threading.Event()
faults = [RuntimeError("sabotage"), SystemExit("sabotage")]


def kill_before_dispatch(point, is_request):
    if point == "before_commit" and is_request:
        committing.set()
    elif point == "outbox_claimed" and committing.is_set():
        threading.Event().wait()  # The dispatcher must not slip in between commit and kill.
    elif point == "committed" and is_request:
        os.killpg(0, signal.SIGKILL)


def raise_on_receipt(point, is_request):
    if point == "received" and is_request and faults:
        raise faults.pop(0)


def log_acknowledgements(point, is_request):
    if point == "before_acknowledge" and is_request:
        print("acknowledging a request")


if fault := os.environ.get("FAULT"):
    crash.hook = lambda point, rows: globals()[fault](
        point, any(getattr(row, "kind", None) == "request" for row in rows)
    )
