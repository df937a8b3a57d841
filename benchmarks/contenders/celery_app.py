"""The Celery settings and worker command that every Celery contender shares."""

import gc
import sys
from datetime import datetime, timedelta, timezone

from celery import Celery
from celery.signals import worker_process_init

from benchmarks.trial import current

trial = current()
app = Celery(trial.name, broker=trial.broker_url)
app.conf.task_default_queue = f"{trial.name}.tasks"


@worker_process_init.connect
def collect_once(**_: object) -> None:
    """A child's first full collection copies pages that it shared with its parent.

    Every worker reaches that state sooner or later, so all are measured in it.
    """
    gc.collect()


def worker_command(index: int) -> list[str]:
    return [
        *(sys.executable, "-m", "celery", "--quiet"),
        *("--app", f"benchmarks.contenders.{trial.contender}:app", "worker"),
        *("--concurrency", str(trial.options.get("processes", 2))),
        *("--hostname", f"{trial.name}-{index}", "--loglevel", "WARNING"),
        *("--without-gossip", "--without-mingle", "--without-heartbeat"),
    ]


def is_near(due: datetime) -> bool:
    """Brokers cannot hold an ETA task for long, so an app gives one only to near timeouts."""
    return due < datetime.now(timezone.utc) + timedelta(minutes=30)
