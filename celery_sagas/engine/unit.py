"""One transaction's sagas and timeouts: locked together, changed in memory, written together."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from datetime import datetime, timedelta
from functools import cached_property

from celery_sagas.api.history import Change
from celery_sagas.core.rows import MessageRow, Address, TimeoutRow
from celery_sagas.engine.instance import Instance
from celery_sagas.engine.mail import Mail, Moment
from celery_sagas.engine.runtime import Runtime
from celery_sagas.store.store import Store


class Unit:
    def __init__(self, runtime: Runtime, store: Store) -> None:
        self.runtime = runtime
        self.store = store
        self.mail = Mail(runtime)
        self.instances: dict[Address, Instance] = {}
        # Timeouts as the database has them; None for one that it was asked for and lacks.
        self._stored: dict[str, TimeoutRow | None] = {}
        # What each changed timeout is to become; None for one that is gone.
        self._final: dict[str, TimeoutRow | None] = {}
        # Sagas that ended while they had timeouts, by id.
        self._ended: list[str] = []
        # Sagas for which held messages should be looked at again.
        self._opened: set[Address] = set()

    @cached_property
    def moment(self) -> Moment:
        return Moment.read(self.store)

    @property
    def now(self) -> datetime:
        return self.moment.now

    def lock(self, refs: Iterable[Address]) -> None:
        if missing := set(refs) - self.instances.keys():
            for row in self.store.sagas.lock(missing):
                self.instances[Address(row.saga_type, row.key)] = Instance(self, row)

    def read_timeouts(self, ids: Sequence[str], *, latest: bool = False) -> None:
        """Read timeouts whose sagas are locked."""
        if missing := [each for each in ids if each not in self._stored]:
            self._stored.update(dict.fromkeys(missing))
            self.remember(self.store.timeouts.get(missing, latest=latest))

    def remember(self, rows: Iterable[TimeoutRow]) -> None:
        self._stored.update((row.id, row) for row in rows)

    def stored_timeout(self, timeout_id: str) -> TimeoutRow | None:
        self.read_timeouts([timeout_id], latest=True)
        return self._stored[timeout_id]

    def set_timeout(self, timeout_id: str, row: TimeoutRow | None) -> None:
        self._final[timeout_id] = row

    def end_timeouts(self, saga_id: str) -> None:
        self._ended.append(saga_id)

    def release_held(self, ref: Address) -> None:
        names = self.runtime.registry.saga_names(ref.saga_type)
        self._opened.update(Address(name, ref.key) for name in names)

    def record(self, change: Change, *, report: bool = False) -> None:
        self.mail.changes.append(change)
        if report:
            self.runtime.listener.changing(change, self.mail)

    def write(self) -> None:
        store, instances = self.store, self.instances
        store.sagas.save([each.row for each in instances.values() if each.changed])
        store.sagas.delete([ref for ref, each in instances.items() if each.row.status == "new"])
        store.history.add(self.mail.changes)
        self._write_timeouts()
        if self.mail.has_rows():
            self.mail.write(store, self.moment)
        # After the mail, which may hold a message for a saga that started later in this batch.
        self.mail.made_ready |= store.messages.release(self._opened)

    def forget(self) -> None:
        """Break the reference cycles, whose collection would take a tenth of a worker's time."""
        for instance in self.instances.values():
            vars(instance).pop("timeouts", None)
        self.instances.clear()

    def _write_timeouts(self) -> None:
        store = self.store
        replaced = [row for each in self._final if (row := self._stored.get(each))]
        store.timeouts.delete([row.id for row in replaced])
        kept = [row for row in self._final.values() if row]
        if kept:
            self._stage(kept)
            store.timeouts.add(kept)
        # A staged timeout may have failed since it was read, so it is looked for too.
        failed = [row.trigger_id for row in replaced if row.status != "waiting"]
        if self._ended:
            store.history.add_ended(self._ended, self.now)
            failed += store.timeouts.delete_of_sagas(self._ended)
        fired = {each.trigger_id for each in self.mail.changes if each.event == "triggered"}
        store.messages.delete(store.failed.with_ids(set(failed) - fired))

    def _stage(self, rows: list[TimeoutRow]) -> None:
        horizon = self.now + timedelta(seconds=self.runtime.settings.eta_horizon)
        ended = set(self._ended)
        for row in rows:
            if row.due_at <= horizon and row.saga_id not in ended:
                row.status = "staged"
                self.mail.add(message_row(row))


def message_row(timeout: TimeoutRow) -> MessageRow:
    """The row that makes a worker fire this version of the timeout."""
    return MessageRow(
        timeout.trigger_id,
        "timeout",
        timeout.type,
        timeout.payload,
        timeout.headers,
        {"timeout_id": timeout.id},
        ordered_at=timeout.due_at,
        available_at=timeout.due_at,
        saga_type=timeout.saga_type,
        key=timeout.key,
        saga_id=timeout.saga_id,
        routed=True,
    )
