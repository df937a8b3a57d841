"""Reading workflows' records: where one is, and which no longer match the code."""

from collections import Counter
from collections.abc import Iterator
from datetime import datetime
from typing import Any, Literal

from celery_sagas.api import codec
from celery_sagas.api.definition import SagaDefinition
from celery_sagas.api.registry import Registry
from celery_sagas.api.workflow import WorkflowState, record_in
from celery_sagas.engine import reports
from celery_sagas.engine.recovery import summary
from celery_sagas.engine.rows import Address, SagaRow
from celery_sagas.instances.models import FlowPlace, FlowStep, InstanceFilter
from celery_sagas.instances.search import InstanceSearch
from celery_sagas.operations.names import Names
from celery_sagas.operations.passwords import masked
from celery_sagas.store.faults import fault_of
from celery_sagas.store.store import Store
from celery_sagas.workflows import recorded_values
from celery_sagas.workflows.entries import described
from celery_sagas.workflows.machine import Turn
from celery_sagas.workflows.records import Suspended, lines_of, turn_in

_STEPS_SHOWN, _NAMED, _PAGE = 50, 20, 200
_INPUTS = {
    "aborted": "was aborted, and began to clean up",
    "again": "was retried",
    "rejected": "rejected a message that had come early",
}


def place_of(store: Store, row: SagaRow) -> FlowPlace | None:
    """None if it is not a workflow. It needs none of the workflow's code."""
    if (state := record_in(row.state)) is None:
        return None
    first = max(state.flow_turns - _STEPS_SHOWN, 0)
    try:
        turns = [turn_in(line) for line in lines_of(store, row.id, state, first)]
    except IndexError:  # It ended or restarted a moment ago, and its pages went.
        turns = []
    timed = (e for turn in turns for e in turn["did"] if e[0] in ("sleep", "receive"))
    names = {each[2]: each[:2] for each in timed if isinstance(each[2], str)}
    steps = [step for turn in turns for step in _steps(turn, names)]
    waits = state.flow_waits if row.runs_code(row.id) else []
    return FlowPlace(steps[-_STEPS_SHOWN:], bool(first or steps[_STEPS_SHOWN:]), waits)


def _steps(turn: Turn, names: dict[str, list[Any]]) -> Iterator[FlowStep]:
    at, (kind, *given) = datetime.fromisoformat(turn["at"]), turn["in"]
    if kind in _INPUTS:
        yield FlowStep(at, _INPUTS[kind])
    elif kind in ("start", "message"):
        yield FlowStep(at, f"{'started by' if kind == 'start' else 'received'} {given[0][0]}")
    elif kind == "outcome":
        outcome = codec.parse("The outcome", recorded_values.body(given[2]))
        error = masked(str(outcome.get("error", ""))).partition("\n")[0][:200]
        how = "succeeded" if given[1] else f"failed: {error}"
        yield FlowStep(at, f'call "{outcome.get("task")}" {how}', not given[1])
    elif kind != "moved":
        wait = names.get(given[0], ["a wait", None])
        ended = "timed out" if wait[0] == "receive" else "ended"
        yield FlowStep(at, f"{described(wait)} {ended if kind == 'due' else 'was cancelled'}")
    for entry in turn["did"]:
        if entry[0] == "receive" and isinstance(entry[2], list):
            yield FlowStep(at, f"received {entry[2][0]}")
        elif entry[0] == "step":
            raised = isinstance(entry[2], dict) and entry[2]["name"]
            how = f"raised {raised}" if raised else "ran"
            yield FlowStep(at, f"{described(entry)} {how}", bool(raised))


def workflows_of(registry: Registry) -> list[SagaDefinition]:
    return [saga for saga in registry.sagas if issubclass(saga.cls, WorkflowState)]


def replay_all(store: Store, registry: Registry) -> Iterator[tuple[Literal["ok", "error"], str]]:
    """The instances that this code cannot replay, and how many still need each piece of old code.

    A replay runs no step, and calls and sends nothing.
    """
    failures, counts = 0, list[str]()
    for saga in workflows_of(registry):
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
        suspended, lines = Suspended(registry, row.id, state), lines_of(store, row.id, state, 0)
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


def _turns_kept(store: Store, row: SagaRow) -> int | None:
    entries = store.failed.with_ids([row.meta.failure.entry]) if row.meta.failure else ()
    bodies = (codec.parse(e.type, e.body) for e in entries if e.type == reports.WORKFLOW_FAILED)
    return next((each["cut"][0] for each in bodies), None)
