"""Pausing, repairing and ending sagas: one, or all that match a filter."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from decimal import Decimal
from itertools import dropwhile, islice
from typing import Any, Literal, TypeVar

from pydantic import TypeAdapter

from celery_sagas.api import codec, times
from celery_sagas.api.errors import ChangeRejected, InvalidArgument, NotFound, suggestion
from celery_sagas.api.handle import ENDED
from celery_sagas.engine.draft import Draft
from celery_sagas.engine.rows import SagaRow
from celery_sagas.instances import repair
from celery_sagas.instances.control import InstanceControl
from celery_sagas.instances.models import (
    RUNNABLE,
    UNFINISHED,
    Instance,
    InstanceFilter,
    instance_of,
    status_of,
)
from celery_sagas.instances.operations import SagaOperations
from celery_sagas.instances.search import (
    InstanceSearch,
    has_status,
    known_at,
    unchanged_since,
    with_ids,
)
from celery_sagas.operations.base import Writing
from celery_sagas.operations.bulk import (
    BATCH,
    CHANGED,
    SAMPLE,
    SELECTED_AT_ONCE,
    LeftAlone,
    Order,
    Preview,
    Target,
)
from celery_sagas.operations.bulk_statements import BulkRow
from celery_sagas.operations.passwords import masked_state
from celery_sagas.operations.payloads import exactly, parse_json, typed_object
from celery_sagas.operations.plain import as_text
from celery_sagas.runtime import Runtime
from celery_sagas.steps.reading import Reading
from celery_sagas.store.store import Store

Action = Literal["pause", "resume", "abort", "terminate", "edit", "rewind", "erase"]
_T = TypeVar("_T")

MEANINGS: dict[str, str] = {
    "pause": "Messages, timeouts and outcomes wait, in order. Running tasks go on.",
    "resume": "The messages, timeouts and outcomes that have waited are handled, in order.",
    "abort": "Calls that succeeded are undone, newest first. This cannot be taken back.",
    "terminate": "Nothing is undone, and children go on. This cannot be taken back.",
    "edit": "No handler runs, and no timeout moves.",
    "rewind": "The step and all after it are forgotten, and run again. This cannot be taken back.",
    "erase": "A live saga is terminated. All that is stored but the key goes, for good.",
}
# The statuses of the sagas that each action changes in bulk.
_APPLIES: dict[str, tuple[str, ...]] = {
    "pause": ("live",),
    "resume": ("paused",),
    "abort": RUNNABLE,
    "terminate": UNFINISHED,
    "edit": RUNNABLE,
    "rewind": RUNNABLE,
    "erase": (*UNFINISHED, *ENDED),
}
# In bulk, these also apply to sagas that changed after the preview: they can be taken back, and
# busy sagas need them most.
_REVERSIBLE = ("pause", "resume")
# Stored in place of the real refusal, which may quote state where an erase could not find it.
_UNFIT = {
    "edit": "The new values do not fit the rest of its state.",
    "rewind": "It cannot be rewound to that step. Try it alone to see why.",
}
_STOP_A_START = ("abort", "terminate")


@dataclass(frozen=True)
class SagaChange:
    action: Action
    shift_timeouts: bool = False
    fields: Mapping[str, Any] = field(default_factory=dict)
    """For an edit: the fields to set, with their values in JSON's shapes."""
    state: str | None = None
    """For an edit of one saga: its whole new state, as JSON."""
    to: int | str | None = None
    """For a rewind: the step's number or name, and whether to run the forgotten steps' undos."""
    undo: bool | None = None
    force: bool = False
    """For a rewind of one workflow: whether an undone call may be given its old key again."""

    def __post_init__(self) -> None:
        if self.action == "rewind" and self.to is None:
            raise InvalidArgument("Say which step to rewind to.")
        if self.action != "rewind" and (self.to, self.undo) != (None, None):
            raise InvalidArgument("Only a rewind takes a step, or a choice about undos.")
        if self.action == "edit" and bool(self.fields) == (self.state is not None):
            raise InvalidArgument(
                "Give either fields to set, as field=value, or a whole new state."
            )
        if self.action != "edit" and (self.fields or self.state is not None):
            raise InvalidArgument("Only an edit takes fields or a state.")
        if self.shift_timeouts and self.action != "resume":
            raise InvalidArgument("Only a resume can shift timeouts.")


class SagaChanges(SagaOperations):
    """Makes an operator's ``SagaChange`` to one saga, or previews and orders it for many."""

    def change(
        self,
        saga: Instance,
        change: SagaChange,
        *,
        expected_version: int | None = None,
        reason: str | None = None,
    ) -> Instance:
        """Change one saga. It is refused if the key has since passed to another instance."""
        if saga.lookup:
            detail = (
                f"No live {saga.saga_type} has the {saga.lookup} {saga.key!r}. Give a saga's key."
            )
            raise ChangeRejected("SagaNotLive", detail)
        if saga.id is None and (
            stopped := self.stop_start(saga.saga_type, saga.key, change.action, reason)
        ):
            return stopped
        if saga.id is None and change.action != "erase":
            raise ChangeRejected("SagaNotLive", f"{saga.saga_type} {saga.key!r} has not started.")

        def work(draft: Draft, store: Store) -> None:
            draft.lock([saga.address])
            row = draft.sagas[saga.address]
            if (None if row.status == "new" else row.id) != saga.id:
                raise ChangeRejected("VersionMismatch", "Another instance has its key now.")
            if expected_version not in (None, row.version):
                detail = f"It is at version {row.version}, not {expected_version}."
                raise ChangeRejected("VersionMismatch", detail)
            LockedSaga(self._runtime, (draft, store)).make(change, row, self._actor, reason)

        self._transact(None, work)
        return self.find(saga.saga_type, saga.key)

    def stop_start(
        self, saga: str, key: str, action: Action, reason: str | None = None
    ) -> Instance | None:
        """Abort or terminate one whose start waits for a worker. None if there is no such start."""
        if action in _STOP_A_START:
            with suppress(NotFound):
                stop, names = (
                    getattr(InstanceControl(self._runtime), action),
                    self._names.sagas(saga),
                )
                stopped = stop((names or [saga])[0], key, actor=self._actor, reason=reason)
                return self.find(stopped.id)
        return None

    def editable(self, saga: Instance) -> str:
        """The state that an edit starts from."""
        with self._runtime.connect() as store:
            rows = store.sagas.read([saga.address])
        return masked_state(as_text(_upgraded(self._runtime, rows[0]))) if rows else "{}"

    def fields(self, saga: object, typed: Sequence[str]) -> dict[str, Any]:
        """Parse assignments such as amount=5. A value is JSON, unless its field takes text."""
        definition = self._runtime.registry.saga((self._names.sagas(saga) or [""])[0])
        if definition is None:
            raise InvalidArgument("Setting fields needs the type of a saga that this code has.")
        if definition.cls.__unjournaled__:
            raise InvalidArgument(
                f"{definition.name} is a workflow, whose record cannot be edited."
            )
        declared, fields = definition.cls.model_fields, dict[str, Any]()
        for each in typed:
            name, equals, text = (part.strip() for part in each.partition("="))
            if not equals or name in fields:
                raise InvalidArgument(f'Write "{each:.100}" as field=value, and each field once.')
            if name not in declared:
                hint = suggestion(name, declared)
                raise InvalidArgument(f'{definition.name} has no field "{name:.100}".{hint}')
            fields[name] = _value(declared[name].annotation, text)
        return fields

    def preview(
        self, where: InstanceFilter, change: SagaChange, as_of: datetime
    ) -> Preview[Instance]:
        """What `order` would select. `as_of` is a moment ago, by the database's clock."""
        with self._runtime.connect() as store:
            search = self._selection(store, where, change, as_of)
            count = search.count(store.sql)
            sample = [instance_of(row) for row in search.page(store.sql, None, SAMPLE)]
        if change.action == "rewind":
            rows = self._selected(search, change)
            sample = [instance_of(row) for row in islice(rows, SAMPLE)]
            count = len(sample) + sum(1 for _ in rows)
        if change.action == "edit" and sample:
            self._rehearse(sample[0], change)
        return Preview(count, sample, as_of)

    def order(self, where: InstanceFilter, change: SagaChange, as_of: datetime) -> Order:
        as_of = times.instant(as_of, "as_of")
        with self._runtime.connect() as store:
            search = self._selection(store, where, change, as_of)
        cls = _class_of(self._runtime, (self._names.sagas(where.saga) or [""])[0])
        fields = exactly(dict(change.fields), cls)
        given = {"shift_timeouts": change.shift_timeouts, "fields": fields}
        details: dict[str, Any] = {name: value for name, value in given.items() if value}
        details |= {"to": change.to, "undo": change.undo} if change.action == "rewind" else {}
        targets = ((row.id, _revision(row)) for row in self._selected(search, change))
        return Order("sagas", change.action, where, as_of, targets, details)

    def _selection(
        self, store: Store, where: InstanceFilter, change: SagaChange, as_of: datetime
    ) -> InstanceSearch:
        if change.state is not None:
            raise InvalidArgument("A whole state is for one saga. For many, give fields to set.")
        if change.force:
            raise InvalidArgument("A rewind is forced for one workflow at a time. Give its key.")
        if where.status == "pending":
            raise InvalidArgument("A saga that has not started can only be erased, one at a time.")
        if change.action == "rewind" and not (where.saga and isinstance(change.to, str)):
            raise InvalidArgument("To rewind many, give their workflow and the name of the step.")
        unchanged = [] if change.action in _REVERSIBLE else [unchanged_since(as_of)]
        applies = has_status(*_APPLIES[change.action])
        return self._search(store, where, applies, known_at(as_of), *unchanged)

    def _selected(self, search: InstanceSearch, change: SagaChange) -> Iterator[SagaRow]:
        after, is_rewind = None, change.action == "rewind"
        most = BATCH if is_rewind else SELECTED_AT_ONCE
        while True:
            with self._runtime.connect() as store:
                rows = search.page(store.sql, after, most, with_state=is_rewind)
                selected = list(self._with_step(store, rows, change)) if is_rewind else rows
            if not rows:
                return
            yield from selected
            after = rows[-1].key, rows[-1].saga_type

    def _with_step(
        self, store: Store, rows: Sequence[SagaRow], change: SagaChange
    ) -> Iterator[SagaRow]:
        """Yield the workflows that have reached the step that a rewind names."""
        for row, turns in repair.records_of(store, rows):
            steps = Reading(self._runtime.registry, turns).steps
            if not any(each.name == change.to for each in steps):
                continue
            if change.undo is None and row.meta.has_calls:
                steps = repair.Steps(self._runtime, store, row).all
                for step in dropwhile(lambda each: each.name != change.to, steps):
                    if step.undo:
                        raise InvalidArgument(repair.undo_needed(row, step))
            yield row

    def _rehearse(self, saga: Instance, change: SagaChange) -> None:
        """Raises what the edit would, and changes nothing."""

        def work(draft: Draft, store: Store) -> None:
            draft.lock([saga.address])
            before = len(draft.effects)
            with suppress(ChangeRejected, NotFound):
                LockedSaga(self._runtime, (draft, store)).make(change, draft.sagas[saga.address])
            draft.undo(before)

        self._runtime.commit(work)


def change_sagas(
    runtime: Runtime, writing: Writing, row: BulkRow, targets: list[Target]
) -> list[LeftAlone]:
    (draft, store), marks = writing, dict(targets)
    change = SagaChange(row.action, **row.details)  # type: ignore[arg-type]
    found, left = with_ids(store.sql, list(marks)), dict.fromkeys(marks, CHANGED)
    draft.lock(addresses := [instance_of(each).address for each in found])
    for address in addresses:
        saga, before = draft.sagas[address], len(draft.effects)
        same = saga.id in marks and (row.action in _REVERSIBLE or _revision(saga) == marks[saga.id])
        if same and status_of(saga) in _APPLIES[row.action]:
            try:
                LockedSaga(runtime, writing).make(change, saga, row.actor, row.reason)
                del left[saga.id]
            except (InvalidArgument, ChangeRejected):
                draft.undo(before)
                left[saga.id] = _UNFIT.get(row.action, CHANGED)
    return [LeftAlone(*each) for each in left.items()]


class LockedSaga(InstanceControl):
    """Changes a locked saga, in a transaction that is open."""

    def __init__(self, runtime: Runtime, writing: Writing) -> None:
        super().__init__(runtime)
        self._writing = writing

    def make(
        self, change: SagaChange, row: SagaRow, actor: str | None = None, reason: str | None = None
    ) -> None:
        self._row = row
        options: dict[str, Any] = {"shift_timeouts": True} if change.shift_timeouts else {}
        if change.action == "edit":
            options["state"] = change.fields or self._unmasked_state(row, change.state or "")
        elif change.action == "rewind":
            options |= {"to": change.to, "undo": change.undo, "force": change.force}
        getattr(self, change.action)(row.saga_type, row.key, actor=actor, reason=reason, **options)

    def _transact(self, session: Any, work: Callable[[Draft, Store], _T]) -> _T:
        return work(*self._writing)

    def _find(self, store: Store, saga: object, key: object) -> SagaRow:
        return self._row

    def _unmasked_state(self, row: SagaRow, typed: str) -> bytes:
        """Return the typed state, with the masked passwords restored in each unchanged field."""
        stored = _upgraded(self._runtime, row)
        given = typed_object(typed, self._runtime.settings.max_bytes)
        real, shown = codec.parse("The state", stored), parse_json(masked_state(as_text(stored)))
        same = {name for name in given if name in shown and repr(shown[name]) == repr(given[name])}
        given = exactly(given, _class_of(self._runtime, row.saga_type))
        return codec.plain_json(given | {name: real[name] for name in same})


def _class_of(runtime: Runtime, name: str) -> Any:
    definition = runtime.registry.saga(name)
    return definition.cls if definition else Any


def _revision(row: SagaRow) -> str:
    """Return a mark that changes with the saga but, unlike its version, not on a failed attempt."""
    return f"{row.status} {row.updated_at and row.updated_at.isoformat()}"


def _upgraded(runtime: Runtime, row: SagaRow) -> bytes:
    if row.state and (saga := runtime.registry.saga(row.saga_type)):
        with suppress(Exception):  # State that cannot be loaded is repaired as it is stored.
            return saga.dump(saga.load(row.state, row.state_version), runtime.settings.max_bytes)
    return row.state or b"{}"


def _value(annotation: Any, text: str) -> Any:
    try:
        value = parse_json(text)
    except ValueError:
        return text
    if isinstance(value, int | float):
        # 1042 may be meant for a str, and 0.10 for a Decimal.
        with suppress(Exception):
            if isinstance(TypeAdapter(annotation).validate_python(text), str | Decimal):
                return text
    return value
