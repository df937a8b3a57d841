"""Each running monitor's state, kept in the database for the pages of every process."""

import socket
from dataclasses import dataclass
from datetime import datetime, timedelta

import sqlalchemy as sa

from celery_sagas.admin.monitor.store import MonitorStore
from celery_sagas.admin.monitor.tables import processes
from celery_sagas.api.ids import new_id

BEAT_SECONDS = 2.0
# Several beats, so that a busy machine raises no false alarm.
_SILENCE = timedelta(seconds=15)
# Fewer reports are read before anyone could read a warning.
_BACKLOG = 500
_NOBODY = (
    "No monitor is running, or none can reach this database, so these pages are out of date and "
    'changes are not sent. Start one with "celery sagas monitor".'
)


@dataclass(frozen=True)
class Health:
    problems: list[str]
    # When a monitor last ran, if none does now.
    silent_since: datetime | None
    waiting_reports: int

    @property
    def is_behind(self) -> bool:
        return self.waiting_reports >= _BACKLOG

    @property
    def is_blind(self) -> bool:
        """Trouble of the monitor's own makes every endpoint look late and silent."""
        return bool(self.problems) or self.is_behind


class Pulse:
    """One process's row. It is written without the writers' lock, which may be what is stuck."""

    def __init__(self, store: MonitorStore) -> None:
        self._store, self._id = store, new_id()

    def beat(self, problems: dict[str, str], waiting: int, *, running: bool = True) -> None:
        values = {
            "seen_at": self._store.now(),
            "running": running,
            "problems": problems,
            "waiting_reports": waiting,
        }
        own = processes.update().where(processes.c.id == self._id)
        with self._store.database.begin() as connection:
            if not connection.execute(own.values(values)).rowcount:
                row = {**values, "id": self._id, "host": socket.gethostname()}
                connection.execute(processes.insert().values(row))

    def health(self, now: datetime, own_problems: list[str]) -> Health:
        """This process's problems, those of the other monitors, or that none is running."""
        latest = sa.select(processes).order_by(processes.c.seen_at.desc())
        alive = (processes.c.running, processes.c.seen_at > now - _SILENCE)
        running = self._store.rows(latest.where(*alive))
        if not (running or own_problems):
            last = self._store.rows(latest.limit(1))
            return Health([_NOBODY], last[0]["seen_at"] if last else None, 0)
        others = [
            f"On {row['host']}: {problem}"
            for row in running
            if row["id"] != self._id
            for problem in row["problems"].values()
        ]
        waiting = max((row["waiting_reports"] for row in running), default=0)
        return Health(list(dict.fromkeys([*own_problems, *others])), None, waiting)
