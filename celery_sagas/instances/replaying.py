"""Replaying stored workflows outside a worker, to check a deploy or to see what they await."""

from collections import Counter
from collections.abc import Iterator
from typing import Any, Literal

from celery_sagas.api import codec
from celery_sagas.api.definition import SagaDefinition
from celery_sagas.api.registry import Registry
from celery_sagas.api.workflow import WorkflowState
from celery_sagas.engine import reports
from celery_sagas.engine.recovery import summary
from celery_sagas.engine.route import registered_saga
from celery_sagas.engine.rows import Address, SagaRow
from celery_sagas.instances.models import InstanceFilter
from celery_sagas.instances.search import InstanceSearch
from celery_sagas.operations.names import Names
from celery_sagas.operations.passwords import masked
from celery_sagas.steps.record import lines_of
from celery_sagas.store.faults import fault_of
from celery_sagas.store.store import Store
from celery_sagas.workflows import recorded_values
from celery_sagas.workflows.records import Suspended

_NAMED, _PAGE = 20, 200


def replay_all(store: Store, registry: Registry) -> Iterator[tuple[Literal["ok", "error"], str]]:
    """The instances that this code cannot replay, and how many still need each piece of old code.

    A replay runs no step, and calls and sends nothing.
    """
    failures, counts = 0, list[str]()
    for saga in registry.workflows:
        count, versions, old = 0, Counter[int](), Counter[str]()
        for row in _live(store, registry, saga):
            if (problem := _replay(store, registry, saga, row, versions, old)) is None:
                continue
            # One that moved on while it was read may have shown half of two records.
            if store.sagas.read([Address(row.saga_type, row.key)]) != [row]:
                continue
            if (count := count + 1) <= _NAMED:
                yield "error", f'{saga.name} "{row.key}" could not go on. {problem}'
        if count > _NAMED:
            yield (
                "error",
                f"{count - _NAMED:,} more instances of {saga.name} could not go on either.",
            )
        failures += count
        counts += _counts(saga, versions, old)
    if not failures:
        yield "ok", "Every live one replays on this code."
    yield from (("ok", each) for each in counts)


def _counts(saga: SagaDefinition, versions: Counter[int], old: Counter[str]) -> Iterator[str]:
    assert issubclass(saga.cls, WorkflowState)
    known = sorted({*saga.cls.__workflows__, *versions})
    for number in known if known != [1] else ():
        yield f"Live instances of {saga.name} on version {number}: {versions[number]:,}."
    for name, count in sorted(old.items()):
        yield f'Live instances of {saga.name} on the old branch of "{name}": {count:,}.'


def _live(store: Store, registry: Registry, saga: SagaDefinition) -> Iterator[SagaRow]:
    """Those whose code is still to run, and that have got past their first turn."""
    after, search = (
        None,
        InstanceSearch(Names(registry), InstanceFilter(saga=saga.name, status="unfinished")),
    )
    while page := search.page(store.sql, after, _PAGE):
        rows = store.sagas.read([Address(row.saga_type, row.key) for row in page])
        running = (row for row in rows if row.status == "live" or row.meta.clean_up)
        yield from sorted((row for row in running if row.state), key=lambda row: row.key)
        after = page[-1].key, page[-1].saga_type


def _replay(
    store: Store,
    registry: Registry,
    saga: SagaDefinition,
    row: SagaRow,
    versions: Counter[int],
    old: Counter[str],
) -> str | None:
    try:
        state = saga.load(row.state or b"", row.state_version)
        assert isinstance(state, WorkflowState)
        if not state.flow_turns:
            raise recorded_values.no_record(saga.name, row.key)
        versions[state.flow_version] += 1
        suspended, lines = Suspended(registry, row.id, state), lines_of(store.pages, row.id, state)
        try:
            # A retry forgets the turns from an error on, so mended code may differ there.
            suspended.replay(lines[: _turns_kept(store, row)])
        finally:
            suspended.machine.close()
        # One that has taken the old branch needs it for each replay, whatever it has done since.
        changes = suspended.machine.changes
        old.update({name: name in changes.declined for name in changes.answers})
    except Exception as error:  # It is the user's code.
        if fault_of(error):
            raise
        return masked(summary(error))
    return None


def awaited_results(registry: Registry, store: Store, row: SagaRow) -> dict[int, Any]:
    """Return the ``returns=`` of each call that the workflow waits for, by its await's number.

    It is empty if this code cannot replay the record.
    """
    try:
        saga = registered_saga(registry, row.saga_type)
        state = saga.load(row.state or b"", row.state_version)
        assert isinstance(state, WorkflowState)
        suspended = Suspended(registry, row.id, state)
        try:
            suspended.replay(lines_of(store.pages, row.id, state))
            waits = suspended.machine.pending.by_number.items()
            return {number: each.wait.given.get("returns", Any) for number, each in waits}
        finally:
            suspended.machine.close()
    except Exception as error:  # It is the user's code.
        if fault_of(error):
            raise
        return {}


def _turns_kept(store: Store, row: SagaRow) -> int | None:
    if row.meta.rewind:
        return int(row.meta.rewind.cut[0])
    entries = store.failed.with_ids([row.meta.failure.entry]) if row.meta.failure else ()
    bodies = (codec.parse(e.type, e.body) for e in entries if e.type == reports.WORKFLOW_FAILED)
    return next((each["cut"][0] for each in bodies), None)
