"""Reading a workflow's steps, and asking for it to be rewound."""

from collections.abc import Collection, Iterator
from dataclasses import replace

from celery_sagas.api import codec
from celery_sagas.api.errors import ChangeRejected, InvalidArgument, Unrecoverable, suggestion
from celery_sagas.api.registry import Registry
from celery_sagas.api.workflow import WorkflowState, record_in
from celery_sagas.calls.statements import CallRows
from celery_sagas.calls.undos import SagaUndos
from celery_sagas.engine import journal, reports
from celery_sagas.engine.draft import Draft
from celery_sagas.engine.effects import Amend, DeleteFailedEntry, Revive
from celery_sagas.engine.meta import PendingRewind
from celery_sagas.engine.ports import Setup
from celery_sagas.engine.rows import Address, CallRow, Cause, PageRow, Runs, SagaRow, but
from celery_sagas.engine.sender import Sender
from celery_sagas.failed.decisions import decide
from celery_sagas.failed.search import of_saga
from celery_sagas.instances.models import RUNNABLE, status_of
from celery_sagas.messages import failures
from celery_sagas.steps import ended
from celery_sagas.steps.models import RewindPreview, Step
from celery_sagas.steps.reading import Reading, arguments_of, how_it_ran
from celery_sagas.steps.record import Turn, lines_of, turn_in
from celery_sagas.store.store import Store
from celery_sagas.workflows.records import PageRows
from celery_sagas.workflows.rewinding import Split, awaited_calls

_MOST_MESSAGES = 1000


def is_workflow(registry: Registry, row: SagaRow) -> bool:
    """Whether it has a record or, having none at present, is registered as a workflow."""
    if row.state:
        return record_in(row.state) is not None
    definition = registry.saga(row.saga_type)
    return definition is None or issubclass(definition.cls, WorkflowState)


def records_of(store: Store, rows: Collection[SagaRow]) -> Iterator[tuple[SagaRow, list[Turn]]]:
    """Yield each workflow's turns, leaving out one whose record went while it was read."""
    pages: dict[str, list[PageRow]] = {row.id: [] for row in rows if row.meta.has_pages}
    for page in PageRows(store.sql).of_sagas(list(pages)):
        pages[page.saga_id].append(page)
    for row in rows:
        state = record_in(row.state)
        if state and pages.get(row.id) != []:
            lines = lines_of(lambda id, _: pages[id], row.id, state)
            if len(lines) == state.flow_turns:
                yield row, list(map(turn_in, lines))


class Steps:
    """The steps of one workflow, whose row was read with its state."""

    def __init__(self, setup: Setup, store: Store, row: SagaRow) -> None:
        self._setup, self._store, self._row = setup, store, row
        self._name = f"{row.saga_type} {row.key!r}"
        if not is_workflow(setup.registry, row):
            raise InvalidArgument(
                f"{self._name} is a class saga, which has no steps. Read its journal, or edit it."
            )
        self._turns = next((turns for _, turns in records_of(store, [row])), [])
        self._reading = Reading(setup.registry, self._turns, values=True)
        self.all = self._reading.steps
        if row.status == "completed":
            self.all = ended.read(store.sql, [row]).get(row.id, [])
        elif self.all and (state := record_in(row.state)):
            self._add_what_is_under_way(state)
        if row.meta.rewind and not row.failed_at:
            self.all = self.all[: row.meta.rewind.to - 1]

    def preview(self, to: int | str) -> RewindPreview:
        """Return what a rewind would forget, or raise why there can be none."""
        row, status = self._row, status_of(self._row)
        if status not in RUNNABLE:
            advice = "so it cannot be rewound. To run it again, start a new instance"
            raise ChangeRejected("SagaNotLive", f"{self._name} is {status}, {advice}.")
        if row.meta.rewind and not row.failed_at:
            detail = f"{self._name} has a rewind that no worker has carried out yet."
            raise ChangeRejected("ChangeUnderWay", detail)
        number = self._number_of(to)
        try:
            needs_force = self._repeated_key(number, undo=True)
        except Unrecoverable as error:
            raise InvalidArgument(f"{self._name}: {error}") from None
        forgotten = self.all[number - 1 :]
        undoable = [each for each in forgotten if each.undo]
        return RewindPreview(forgotten, undoable, row.version, needs_force)

    def rewind(
        self, draft: Draft, to: int | str, undo: bool | None, cause: Cause, *, force: bool
    ) -> None:
        """Store the rewind of a locked workflow. A worker carries it out before any other input."""
        preview, row = self.preview(to), self._row
        if not isinstance(undo, bool | None):
            raise InvalidArgument(f"undo= takes True or False, not {undo!r:.100}.")
        if preview.undoable and undo is None:
            raise InvalidArgument(undo_needed(row, preview.undoable[0]))
        address, step = Address(row.saga_type, row.key), preview.forgotten[0]
        undo = undo is not False
        why = preview.needs_force if undo else self._repeated_key(step.number, undo=False)
        if why and not force:
            raise InvalidArgument(
                f"{self._name} is not rewound. {why} If the value is no idempotency key, use "
                "force=True in Python, or --force on the command line."
            )
        self._clear_failure(draft, address, cause)
        control = reports.control(address.instance(row.id), reports.REWIND, {})
        cut = self._reading.cuts[step.number]
        may_undo = self._cancel_unstarted(SagaUndos(draft, address), step.number, undo=undo)
        pending = PendingRewind(control.row.message_id, step.number, list(cut), undo, may_undo)
        meta = replace(draft.sagas[address].meta, rewind=pending, failure=None)
        draft.extend(
            [Amend(address, {"meta": meta, "paused_at": None, "failed_at": None}), control]
        )
        effects = [{"effect": f"back to step {step.number}", "type": step.name}]
        effects += (
            {"effect": "to undo" if undo else "not to undo", "type": each.name}
            for each in preview.undoable[: journal.MOST_EFFECTS]
        )
        journal.note(draft, address, "rewound", cause, effects=effects)

    def _repeated_key(self, to: int, *, undo: bool) -> str | None:
        """Say which call would be undone, and then be made again with the same ``flow.uuid()``.

        It raises ``Unrecoverable`` if the record cannot be cut at that step.
        """
        reading = self._reading
        split, keys_from = Split(self._turns, reading.cuts[to]), reading.keys_from
        children = reading.children_with_keys(to)
        if not undo and (running := children & reading.unfinished.keys()):
            return (
                f"The child of step {min(running)} is aborted, so it runs its own undos, and would "
                "then be given the same flow.uuid() again. For a new key, run all the undos."
            )
        undone = split.undone | split.noted("unwanted") | children
        undone |= {each.number for each in self.all[to - 1 :] if undo and each.undo}
        if not (repeats := [(keys_from[n], n) for n in undone if keys_from.get(n, to) < to]):
            return None
        first, number = min(repeats)
        return (
            f"After its undo, step {number}, {self.all[number - 1].name}, would be given the same "
            "flow.uuid() again, and a service that has seen that key would skip the call. For a "
            f"new key, rewind to step {first}."
        )

    def _cancel_unstarted(self, calls: SagaUndos, first: int, *, undo: bool) -> bool:
        """Cancel the forgotten calls that a worker might start before it takes the rewind up.

        Returns whether any of them keeps an undo.
        """
        state = record_in(self._row.state)
        awaited = awaited_calls(calls.having("running"), state.flow_run) if state else []
        unstarted = [e for number, e in awaited if number >= first and calls.is_unstarted(e)]
        for call in unstarted:
            calls.disown(call if undo else but(call, undo=None))
        return undo and any(call.undo is not None for call in unstarted)

    def _clear_failure(self, draft: Draft, address: Address, cause: Cause) -> None:
        """Take the workflow's entries out of the failed list. Messages and outcomes are retried."""
        entries = draft.reader.lock_failed(address) if self._row.failed_at else ()
        for entry in (each for each in entries if failures.caused_by(self._row, each)):
            if entry.type in reports.REWINDING:
                draft.add(DeleteFailedEntry(entry.message_id))
            elif entry.kind == "outcome":
                draft.add(Revive(entry))
            else:
                decide(draft, self._store, [entry], "retry", None, cause, force=True)

    def _number_of(self, to: int | str) -> int:
        if type(to) not in (int, str):
            raise InvalidArgument(f"to= takes a step's number or name, not {to!r:.100}.")
        if step := next((each for each in self.all if to in (each.number, each.name)), None):
            return step.number
        if not self.all:
            raise InvalidArgument(f"{self._name} has recorded no step. Retry its failed entry.")
        guess = suggestion(to, {each.name for each in self.all}) if isinstance(to, str) else ""
        raise InvalidArgument(
            f"{self._name} has no step {to!r:.100}. Its steps are 1 to {len(self.all)}.{guess}"
        )

    def _add_what_is_under_way(self, state: WorkflowState) -> None:
        """Add what the calls' rows know, and the record does not."""
        for step, wait in zip(self._reading.unfinished.values(), state.flow_waits, strict=False):
            step.where = step.where or wait.rpartition(" at ")[2]
        calls, name_of = CallRows(self._store.sql), Sender(self._setup, lambda _: None).name_of
        stored = calls.of_saga(self._row.id, ("running", "succeeded"), None)
        awaited = [e for e in awaited_calls(stored, state.flow_run) if e[0] <= len(self.all)]
        running = {call.id: (n, call) for n, call in awaited if n in self._reading.unfinished}
        runs = {call.id: of_job for call, of_job in calls.with_runs(list(running))}
        for id, (number, call) in running.items():
            step, of_job = self.all[number - 1], runs.get(id, Runs())
            step.started_at, step.attempts = of_job.started_at, call.attempt + of_job.repeats
            step.status = "queued" if of_job.is_queued and not call.child else "running"
        if running:
            self._add_unhandled_outcomes(running, runs)
        for number, call in awaited:
            step = self.all[number - 1]
            step.arguments = arguments_of(call.signature)
            step.undo = name_of(call.undo) if call.undo else None

    def _add_unhandled_outcomes(
        self, running: dict[str, tuple[int, CallRow]], runs: dict[str, Runs]
    ) -> None:
        """Add the outcomes that the record lacks: those that wait, or that failed the workflow."""
        address = Address(self._row.saga_type, self._row.key)
        for row in of_saga(self._store.sql, address, _MOST_MESSAGES):
            if (outcome := row.meta.outcome) and outcome.call in running:
                number, call = running[outcome.call]
                if call.attempt == outcome.attempt:
                    body, at = codec.as_text(row.body), row.ordered_at
                    ran = how_it_ran(call, runs.get(call.id, Runs()), at, values=False)
                    given = ["outcome", number, row.type == "TaskSucceeded", body]
                    self._reading.take({"at": at.isoformat(), "in": given, "did": [], "ran": ran})


def undo_needed(row: SagaRow, step: Step) -> str:
    return (
        f"Rewinding {row.saga_type} {row.key!r} forgets step {step.number}, {step.name}, which has "
        f"the undo {step.undo}. Say whether to run the undos: undo=True or undo=False in Python, "
        "--undo or --no-undo on the command line."
    )
