"""Pairing the awaits in a workflow's record with the inputs that ended them."""

from collections import defaultdict
from collections.abc import Iterable
from datetime import datetime, timedelta
from typing import Any

from celery_sagas.api import codec
from celery_sagas.api.registry import Registry
from celery_sagas.engine.rows import CallRow, Runs
from celery_sagas.engine.sender import is_child
from celery_sagas.steps.models import Step, StepStatus
from celery_sagas.steps.record import AWAITS, NOTES, Cut, Turn, parsed

# Format 2 did not count what was sent before an await, so all of it is taken to have been.
_ALL_SENT = 2**31
_LONGEST_ERROR, _LONGEST_ARGUMENTS = 500, 4096


class Reading:
    """Reads a workflow's turns into steps.

    Without ``values``, steps have no results or arguments, and only their errors' classes.
    """

    def __init__(self, registry: Registry, turns: Iterable[Turn], *, values: bool = False) -> None:
        self._registry, self._values = registry, values
        self.steps: list[Step] = []
        # By a step's number: the place just before it, the ids that its call or timeout has had,
        # and the message that it was given.
        self.cuts: dict[int, Cut] = {}
        self.ids: defaultdict[int, list[str]] = defaultdict(list)
        self.letters: dict[int, list[Any]] = {}
        self.unfinished: dict[int, Step] = {}
        # For each call that was given a ``flow.uuid()``: the first step after the draw.
        self.keys_from: dict[int, int] = {}
        self._children_with_keys: list[Step] = []
        # The untaken messages that format 2 kept in the record.
        self.early: list[list[Any]] = []
        self._by_id: dict[str, Step] = {}
        self._is_aborted = False
        for place, turn in enumerate(turns):
            self.take(turn, place)

    def take(self, turn: Turn, place: int = 0) -> None:
        self._now, count = datetime.fromisoformat(turn["at"]), 0
        self._deliver(turn)
        for kind, label, data, *_ in turn["did"]:
            if kind == "retried":
                self._now, self.early = datetime.fromisoformat(data), []
            elif kind == "withdrawn":
                self._withdraw(label, data)
            elif kind in AWAITS and turn["in"][0] == "again":
                self._begin(self.steps[turn["in"][1] - 1], data)
            elif kind in AWAITS:
                number = len(self.steps) + 1
                facts = turn.get("of", {}).get(str(number), {"sent": _ALL_SENT})
                step = Step(number, kind, label or kind, facts.get("where"), "waiting", self._now)
                self.steps.append(step)
                self.cuts[number] = Cut(place, count, facts.get("sent", 0))
                if "key_from" in facts:
                    self.keys_from[number] = facts["key_from"]
                if "is_child" in facts:
                    self._children_with_keys.append(step)
                self._begin(step, data, facts.get("seconds", 0))
            count += kind not in NOTES

    def children_with_keys(self, first: int = 1) -> set[int]:
        """Return the steps, from that one on, of children that have a key and have not succeeded.

        Such a child has been aborted, or is if it is forgotten, and its undos may spend that key.
        """
        children = self._children_with_keys
        return {e.number for e in children if e.number >= first and e.status != "succeeded"}

    def _begin(self, step: Step, data: Any, seconds: float = 0) -> None:
        self.unfinished[step.number], step.called_at = step, self._now
        step.status = "running" if step.kind == "call" else "waiting"
        step.started_at = None if step.kind == "call" else self._now
        if step.kind == "step":
            self._now += timedelta(seconds=seconds)
            self._end_step(step, data)
        elif isinstance(data, str):
            self._by_id[data] = step
            self.ids[step.number].append(data)
        elif isinstance(data, list):
            self._receive(step, data)
        elif step.kind == "receive" and self._is_aborted:
            self._end(step, "withdrawn")
        elif step.kind == "receive" and (early := self._early_for(step)):
            self.early.remove(early)
            self._receive(step, early)

    def _early_for(self, step: Step) -> list[Any] | None:
        return next((each for each in self.early if self._fits(each[0], step.name)), None)

    def _deliver(self, turn: Turn) -> None:
        match turn["in"]:
            case ["start", _, early]:
                self.early = list(early or ())
            case ["message", letter]:
                self._deliver_message(letter)
            case ["rejected", place]:
                del self.early[place : place + 1]
            case ["moved"]:
                self.early = []
            case ["aborted", *_]:
                self._is_aborted = True
            case ["outcome", number, succeeded, body, *_] if number in self.unfinished:
                self._end_call(self.unfinished[number], succeeded, body, turn.get("ran", {}))
            case ["late", body, id] if id in self._by_id:
                self._end_call(self._by_id[id], True, body, {})
            case ["due", id] if step := self._by_id.get(id):
                self._end(step, "timed_out" if step.kind == "receive" else "succeeded")
            case ["cancelled", id] if step := self._by_id.get(id):
                self._fail(step, "SleepCancelled", "")

    def _deliver_message(self, letter: list[Any]) -> None:
        receiving = [each for each in self.unfinished.values() if each.kind == "receive"]
        fitting = next((each for each in receiving if self._fits(letter[0], each.name)), None)
        # One that has a place in the mailbox was waited for, even if its class is unknown here.
        if step := fitting or next(iter(receiving if len(letter) > 3 else ()), None):
            self._receive(step, letter)
        else:
            self.early.append(letter)

    def _fits(self, name: str, wanted: str) -> bool:
        classes = getattr(self._registry.message_class(name), "__mro__", ())
        return name == wanted or any(wanted in getattr(e, "__stored_names__", ()) for e in classes)

    def _withdraw(self, label: str | None, number: int | None) -> None:
        """Withdraw a step, found by its number or, in a record of format 2, by its label."""
        named = (each for each in self.unfinished.values() if each.name == (label or "sleep"))
        if step := self.unfinished.get(number) if number else next(named, None):
            self._end(step, "withdrawn")

    def _receive(self, step: Step, letter: list[Any]) -> None:
        self.letters[step.number] = letter
        self._end(step, "succeeded")
        step.result = parsed(letter[1]) if self._values else None

    def _end_step(self, step: Step, data: Any) -> None:
        if isinstance(data, str):
            self._end(step, "succeeded")
            step.result = parsed(data).get("result") if self._values else None
        else:
            args = data["parts"]["args"][1] if "parts" in data else data.get("args", ())
            self._fail(step, data["name"], ", ".join(e for e in args if isinstance(e, str)))

    def _end_call(self, step: Step, succeeded: bool, body: str, ran: dict[str, Any]) -> None:
        if succeeded:
            self._end(step, "succeeded")
            step.result = parsed(body).get("result") if self._values else None
        else:
            failure = parsed(body)
            cls, text = failure.get("error_type"), str(failure.get("error", ""))
            self._fail(step, cls or "CallFailed", failure.get("message", "") if cls else text)
        if ran:
            step.started_at = ran["started"] and datetime.fromisoformat(ran["started"])
            step.ended_at, step.attempts = datetime.fromisoformat(ran["ended"]), ran["attempts"]
            step.arguments = ran.get("arguments") if self._values else None

    def _fail(self, step: Step, cls: str, text: str) -> None:
        self._end(step, "failed")
        line = text.strip().partition("\n")[0][:_LONGEST_ERROR]
        step.error = f"{cls}: {line}" if line and self._values else cls

    def _end(self, step: Step, status: StepStatus) -> None:
        self.unfinished.pop(step.number, None)
        step.status, step.ended_at = status, self._now


def how_it_ran(call: CallRow, runs: Runs, ended: datetime, *, values: bool) -> dict[str, Any]:
    """Return what the turn of a call's outcome keeps as "ran"."""
    ran: dict[str, Any] = {
        "started": runs.started_at and runs.started_at.isoformat(),
        "ended": ended.isoformat(),
        "attempts": call.attempt + runs.repeats,
    }
    if values and len(call.signature) <= _LONGEST_ARGUMENTS:
        ran["arguments"] = arguments_of(call.signature)
    return ran


def arguments_of(captured: bytes) -> dict[str, Any] | None:
    """Return None for a canvas, and for arguments that are not stored as JSON."""
    stored = codec.parse("The call", captured)
    if is_child(captured):
        return {"args": [], "kwargs": parsed(stored["body"])}
    args, kwargs = stored.get("args"), stored.get("kwargs")
    is_plain = isinstance(args, list) and isinstance(kwargs, dict) and "__type__" not in kwargs
    return {"args": args, "kwargs": kwargs} if is_plain and not stored.get("subtask_type") else None
