"""Keeping a worker's connections from one wake-up to the next.

Celery closes Django's connections around every task. So as a task of ours ends, its connection
is taken off Django's wrapper, where Celery would find it, and the next task is given it back.
"""

import os
from collections import defaultdict
from contextlib import suppress
from typing import Any

from celery import signals
from django import db

from celery_sagas.broker.signatures import is_our_task
from celery_sagas.contrib.django.pools import is_pooled

# As many as an engine of our own keeps.
_MOST = 10


class Spares:
    def __init__(self, alias: str) -> None:
        self._alias = alias
        # A child process neither uses its parent's nor lets them be collected, which closes them.
        self._kept: dict[int, list[Any]] = defaultdict(list)
        signals.task_prerun.connect(self._before_task)

    def keep(self) -> None:
        django, kept = db.connections[self._alias], self._kept[os.getpid()]
        clean = django.autocommit and not (django.in_atomic_block or django.errors_occurred)
        if django.connection is not None and clean and not is_pooled(django) and len(kept) < _MOST:
            kept.append(django.connection)
            django.connection = None

    def give_back(self) -> None:
        django = db.connections[self._alias]
        if django.connection is None and not django.in_atomic_block:
            with suppress(IndexError):
                django.connection = self._kept[os.getpid()].pop()
                # As connecting would. This thread's wrapper may be new, or may have lost another.
                django.autocommit, django.run_on_commit = True, []
                django.closed_in_transaction = django.needs_rollback = django.errors_occurred = (
                    False
                )

    def close(self) -> None:
        for driver in self._kept.pop(os.getpid(), ()):
            with suppress(Exception):
                driver.close()

    def _before_task(self, sender: Any, **_: Any) -> None:
        """The app's own tasks get new connections, as ever, and do not hold a second one open."""
        if not (is_our_task(sender.name) or sender.request.is_eager):
            with suppress(Exception):
                self._kept[os.getpid()].pop().close()
