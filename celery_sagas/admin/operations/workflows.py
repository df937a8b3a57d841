"""Reading workflows' records: where one is, and which no longer match the code."""

from collections.abc import Iterator
from datetime import datetime
from typing import Any

from celery_sagas.admin.operations.passwords import masked
from celery_sagas.admin.operations.results import FlowPlace, FlowStep
from celery_sagas.api import codec
from celery_sagas.api.definition import SagaDefinition
from celery_sagas.api.registry import Registry
from celery_sagas.api.workflow import WorkflowState, record_in
from celery_sagas.core.recovery import summary
from celery_sagas.core.rows import Address, SagaRow
from celery_sagas.programs import kept
from celery_sagas.programs.entries import described
from celery_sagas.programs.machine import Turn
from celery_sagas.programs.records import Suspended, lines_of, turn_in
from celery_sagas.store.faults import fault_of
from celery_sagas.store.search.sagas import SagaQuery, SagaSearch
from celery_sagas.store.store import Store

_STEPS_SHOWN, _NAMED, _PAGE = 50, 20, 200


def place_of(store: Store, row: SagaRow) -> FlowPlace | None:
    """None if it is not a workflow. It needs none of the workflow's code."""
    if (state := record_in(row.state)) is None:
        return None
    first = max(state.flow_turns - _STEPS_SHOWN, 0)
    try:
        turns = [turn_in(line) for line in lines_of(store, row.id, state, first)]
    except IndexError:  # It ended or restarted a moment ago, and its pages went.
        turns = []
    names = {e[2]: e[:2] for turn in turns for e in turn["did"] if e[0] in ("sleep", "receive")}
    steps = [step for turn in turns for step in _steps(turn, names)]
    waits = state.flow_waits if row.status == "live" else []
    return FlowPlace(steps[-_STEPS_SHOWN:], bool(first or steps[_STEPS_SHOWN:]), waits)


def _steps(turn: Turn, names: dict[str, list[Any]]) -> Iterator[FlowStep]:
    at, (kind, *given) = datetime.fromisoformat(turn["at"]), turn["in"]
    if kind in ("start", "message"):
        yield FlowStep(at, f"{'started by' if kind == 'start' else 'received'} {given[0][0]}")
    elif kind == "outcome":
        outcome = codec.parse("The outcome", kept.body(given[2]))
        error = masked(str(outcome.get("error", ""))).partition("\n")[0][:200]
        how = "succeeded" if given[1] else f"failed: {error}"
        yield FlowStep(at, f'call "{outcome.get("task")}" {how}', not given[1])
    elif kind == "rejected":
        yield FlowStep(at, "rejected a message that had come early")
    else:
        wait = names.get(given[0], ["a wait", None])
        ended = "timed out" if wait[0] == "receive" else "ended"
        yield FlowStep(at, f"{described(wait)} {ended if kind == 'due' else 'was cancelled'}")
    for entry in turn["did"]:
        if entry[0] == "step":
            raised = isinstance(entry[2], dict) and entry[2]["name"]
            how = f"raised {raised}" if raised else "ran"
            yield FlowStep(at, f"{described(entry)} {how}", bool(raised))


def workflows_of(registry: Registry) -> list[SagaDefinition]:
    return [saga for saga in registry.sagas if issubclass(saga.cls, WorkflowState)]


def mismatches(store: Store, registry: Registry) -> Iterator[str]:
    """Replays every live instance. A replay runs no step, and calls and sends nothing."""
    for saga in workflows_of(registry):
        count = 0
        for row in _live(store, saga):
            if (problem := _replay(store, registry, saga, row)) is None:
                continue
            # One that moved on while it was read may have shown half of two records.
            if store.sagas.read([Address(row.saga_type, row.key)]) != [row]:
                continue
            if (count := count + 1) <= _NAMED:
                yield f'{saga.name} "{row.key}" could not go on. {problem}'
        if count > _NAMED:
            yield f"{count - _NAMED:,} more instances of {saga.name} could not go on either."


def _live(store: Store, saga: SagaDefinition) -> Iterator[SagaRow]:
    after = None
    while page := SagaSearch(store.sql).page(SagaQuery(["live"], saga.names), after, _PAGE):
        rows = store.sagas.read([Address(row.saga_type, row.key) for row in page])
        yield from sorted((row for row in rows if row.status == "live"), key=lambda row: row.key)
        after = page[-1].key, page[-1].saga_type


def _replay(store: Store, registry: Registry, saga: SagaDefinition, row: SagaRow) -> str | None:
    try:
        state = saga.load(row.state or b"", row.state_version)
        assert isinstance(state, WorkflowState)
        if not state.flow_turns:
            raise kept.no_record(saga.name, row.key)
        suspended = Suspended(registry, row.id, state)
        try:
            suspended.replay(lines_of(store, row.id, state, 0))
        finally:
            suspended.machine.close()
    except Exception as error:  # It is the user's code.
        if fault_of(error):
            raise
        return masked(summary(error))
    return None
