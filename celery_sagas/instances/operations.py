"""What the command line and the console need of sagas, beyond ``sagas.instances``."""

from __future__ import annotations

import builtins
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from celery_sagas.api.errors import InvalidArgument, NotFound, NotIndexed, suggestion
from celery_sagas.api.handle import ENDED
from celery_sagas.calls.models import CallFilter, awaited_by_abort
from celery_sagas.calls.operations import CallOperations
from celery_sagas.engine.journal import MOST_ENTRIES
from celery_sagas.engine.rows import MailRow
from celery_sagas.events.models import event_of
from celery_sagas.events.statements import LAST, EventRows
from celery_sagas.failed.models import UnfinishedMessage, unfinished_message, without_passwords
from celery_sagas.failed.search import of_saga
from celery_sagas.instances import repair, timings
from celery_sagas.instances.control import InstanceControl
from celery_sagas.instances.models import Instance, InstanceFilter, SagaDetail, instance_of
from celery_sagas.instances.search import with_ids
from celery_sagas.messages.mailbox import MailRows
from celery_sagas.operations import names
from celery_sagas.operations.base import ForOperator
from celery_sagas.operations.paging import Page
from celery_sagas.operations.passwords import masked_state, masked_value
from celery_sagas.operations.plain import as_text
from celery_sagas.steps.models import RewindPreview, Step
from celery_sagas.timeouts.models import TimeoutFilter
from celery_sagas.timeouts.operations import TimeoutOperations

# A saga may have any number of messages and events.
_SHOWN = 200


class SagaOperations(ForOperator, InstanceControl):
    # Only `detail` shows a saga's state, and it hides the passwords there.
    _lists_state = False

    def types(self) -> builtins.list[str]:
        return sorted(saga.name for saga in self._runtime.registry.sagas)

    def workflow_types(self) -> builtins.list[str]:
        return sorted(saga.name for saga in self._runtime.registry.workflows)

    def lookups(self) -> builtins.list[str]:
        return sorted({field for saga in self._runtime.registry.sagas for field in saga.lookups})

    def lookups_holding(self, where: InstanceFilter) -> Iterator[str]:
        """The conditions that find a saga if the filter's key is taken for a lookup's value."""
        typed = str(where.key or "")
        for condition in (typed, *(f"{field}={typed}" for field in self.lookups())):
            with suppress(InvalidArgument, NotIndexed):
                # The search by key has already found what only waits under the value.
                by_value = where.model_copy(update={"key": None, "where": condition})
                if self._instances(by_value, None, 1, only_started=condition != typed):
                    yield condition

    def find(self, saga: str, key: str | None = None, lookup: str | None = None) -> Instance:
        """Find a saga by its type and key or, with no key, by its id. Raises ``NotFound``."""
        if key is None:
            with self._runtime.connect() as store:
                rows = with_ids(store.sql, names.ids(saga) or ())
            if not rows:
                raise NotFound(
                    f'No saga has the id "{saga}". Its key may be in use by a newer one. A saga '
                    "can also be named by its type and its key."
                )
            return instance_of(rows[0])
        where = InstanceFilter(saga=saga, key=key)
        started = [] if lookup else self._instances(where, None, _SHOWN, only_started=True)
        found = started or self._instances(where, None, _SHOWN)
        if not (found := [each for each in found if lookup in (None, each.lookup)]):
            known = self._runtime.registry.saga((self._names.sagas(saga) or [saga])[0])
            hint = "" if known else f" This code has no such saga.{suggestion(saga, self.types())}"
            raise NotFound(f'No {saga} has the key "{key}".{hint}')
        # After a rename, a key may have a completed row under the old name and a live one too.
        return min(found, key=lambda s: (bool(s.lookup), s.key != key, s.status in ENDED))

    def detail(self, saga: Instance, *, timeline: bool = True) -> SagaDetail:
        ref, registry = saga.address, self._runtime.registry
        names, most = registry.saga_names(ref.saga_type), _SHOWN + 1
        calls = CallOperations(self._runtime, self._actor)
        with self._runtime.connect() as store:
            now = store.now()
            row = next(iter(store.sagas.read([ref])), None)
            is_workflow = row is not None and repair.is_workflow(registry, row)
            steps = repair.Steps(self._runtime, store, row).all if row and is_workflow else None
            messages = of_saga(store.sql, ref, _SHOWN + 1)
            mail = MailRows(store.sql).oldest(ref, None, 0, _SHOWN + 1)
            events = (
                EventRows(store.sql).journal(names, saga.key, LAST, most, backwards=True)
                if timeline
                else []
            )
        called = calls.page(CallFilter(saga_id=saga.id)) if saga.id else Page([])
        timeouts, definition = (
            TimeoutOperations(self._runtime, self._actor),
            registry.saga(saga.saga_type),
        )
        awaited = map(awaited_by_abort, called.items if saga.status == "aborting" else ())
        waiting = [
            *(unfinished_message(each, registry, now) for each in messages),
            *map(self._untaken, mail),
        ]
        return SagaDetail(
            saga=saga,
            state=masked_state(as_text(row.state))
            if row and row.state and not is_workflow
            else None,
            timeouts=timeouts.page(TimeoutFilter(saga_id=saga.id)) if saga.id else Page([]),
            messages=[without_passwords(each) for each in waiting[:_SHOWN]],
            timeline=[event_of(each) for each in events[-_SHOWN:]],
            more_messages=len(waiting) > _SHOWN,
            more_events=len(events) > _SHOWN,
            calls=called,
            waits_for=[*dict.fromkeys(filter(None, awaited))],
            steps=steps and without_secrets(steps[-_SHOWN:]),
            journal=(definition and definition.journal) or self._runtime.settings.journal,
            trimmed=saga.version > MOST_ENTRIES,
        )

    def workflows(self) -> builtins.list[timings.WorkflowSummary]:
        with self._runtime.connect() as store:
            return timings.summaries(store, self._runtime.registry)

    def steps_of(self, saga: Instance) -> builtins.list[Step]:
        return without_secrets(self.steps(*saga.address))

    def rewind_preview(self, saga: Instance, to: int | str) -> RewindPreview:
        found = self.preview_rewind(*saga.address, to=to)
        forgotten, undoable = map(without_secrets, (found.forgotten, found.undoable))
        return replace(found, forgotten=forgotten, undoable=undoable)

    def _untaken(self, row: MailRow) -> UnfinishedMessage:
        return UnfinishedMessage(
            id=row.message_id,
            type=row.type,
            kind="share",
            status="untaken",
            stored_at=row.ordered_at,
            headers=row.headers,
            body=row.body,
            saga_type=row.saga_type,
            key=row.key,
        )


def without_secrets(steps: list[Step]) -> list[Step]:
    shown = ("error", "arguments", "result")
    return [replace(e, **{name: masked_value(getattr(e, name)) for name in shown}) for e in steps]
