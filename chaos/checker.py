"""Judges a run from the ledger alone. It imports nothing of celery-sagas.

sent       a message was accepted; `note` names the group that it was sent in
doomed     a message was accepted that must be parked, with `note` in its error, and have no effect
stored     the group had been committed by `at`
handled    a message's effect; with `due`, it requested a timeout of the same item
moved      the item's timeout was rescheduled to `due`
cancelled  the item's timeout was cancelled, or its saga completed
fired      a timeout's effect
enqueued   a handler enqueued a task; the item is new for each run of the handler
ran        that task ran, under the Celery id in `note`
unsafe     until `at`, the broker may have lost what it had been given
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from chaos.ledger import Entry

Events = dict[str, list[Entry]]


@dataclass
class Verdict:
    messages: int
    timeouts: int
    tasks: int
    findings: dict[str, list[str]]

    @property
    def is_clean(self) -> bool:
        return not any(self.findings.values())


def check(entries: Iterable[Entry]) -> Verdict:
    events: Events = defaultdict(list)
    for entry in entries:
        events[entry.event].append(entry)
    due = _due_times(events)
    return Verdict(
        messages=len(_items(events["handled"])),
        timeouts=len(_items(events["fired"])),
        tasks=len(_items(events["ran"])),
        findings={
            "lost": [*_lost(events, due)],
            "doubled": [*_doubled(events)],
            "early": [*_early(events, due)],
            "overtaking": [*_overtaking(events, due)],
            "overlapping": [*_overlapping(events)],
            "uncommitted": [*_uncommitted(events, due)],
        },
    )


def wrongly_parked(doomed: list[Entry], parked: list[tuple[bytes, str]]) -> Iterator[str]:
    """`parked`, as bodies and errors, must be the doomed messages, once each, and nothing else."""
    causes = {entry.item: entry.note for entry in doomed}
    for body, error in parked:
        item = next((item for item in causes if f'"{item}"'.encode() in body), None)
        if item is None or causes.pop(item) not in error:
            yield f"{body!r} was parked: {error[:300]}"
    for item in causes:
        yield f"{item} is not in the failed list"


def _items(entries: list[Entry]) -> set[str]:
    return {entry.item for entry in entries}


def _due_times(events: Events) -> dict[str, float]:
    """When each timeout should fire, after its last change. Cancelled means never."""
    due = {entry.item: entry.due for entry in events["handled"] if entry.due is not None}
    due |= {entry.item: entry.due for entry in sorted(events["moved"], key=lambda e: e.step)}
    return due | dict.fromkeys(_items(events["cancelled"]), math.inf)


def _lost(events: Events, due: dict[str, float]) -> Iterator[str]:
    for item in _items(events["sent"]) - _items(events["handled"]):
        yield f"message {item} was never handled"
    for item in due.keys() - _items(events["fired"]):
        if due[item] != math.inf:
            yield f"timeout {item} never fired"
    safe_from = max((entry.at for entry in events["unsafe"]), default=0)
    for item in {e.item for e in events["enqueued"] if e.at > safe_from} - _items(events["ran"]):
        yield f"task {item} never ran"


def _doubled(events: Events) -> Iterator[str]:
    for event in "handled", "fired":
        for item, times in Counter(entry.item for entry in events[event]).items():
            if times > 1:
                yield f"{item} was {event} {times} times"
    # A task may run again, but its receiver can tell only if the id is the same.
    for item, ids in Counter(item for item, _ in {(e.item, e.note) for e in events["ran"]}).items():
        if ids > 1:
            yield f"task {item} ran under {ids} ids"


def _early(events: Events, due: dict[str, float]) -> Iterator[str]:
    for entry in events["fired"]:
        lead = due.get(entry.item, entry.at) - entry.at
        if lead == math.inf:
            yield f"timeout {entry.item} fired though it was cancelled"
        elif lead > 0:
            yield f"timeout {entry.item} fired {lead:.6f} s early"


def _overtaking(events: Events, due: dict[str, float]) -> Iterator[str]:
    stored_by = {entry.item: entry.at for entry in events["stored"]}
    # A message that found its saga completed has no step: it came after all of them.
    steps = {entry.item: entry.step or math.inf for entry in events["handled"]}
    messages = defaultdict(list)
    for entry in events["sent"]:
        if entry.note in stored_by and entry.item in steps:
            messages[entry.saga].append((stored_by[entry.note], steps[entry.item], entry.item))
    for fired in events["fired"]:
        due_at = due.get(fired.item, -math.inf)
        for stored, step, item in messages[fired.saga]:
            if step > fired.step and stored < due_at != math.inf:
                yield f"timeout {fired.item} overtook message {item}"


def _overlapping(events: Events) -> Iterator[str]:
    steps = defaultdict(list)
    for entry in events["handled"] + events["fired"]:
        if entry.step is not None:
            steps[entry.saga].append(entry.step)
    for saga, taken in steps.items():
        if sorted(taken) != list(range(1, len(taken) + 1)):
            yield f"saga {saga} ran {len(taken)} handlers, which saw {len(set(taken))} states"


def _uncommitted(events: Events, due: dict[str, float]) -> Iterator[str]:
    for item in _items(events["handled"]) - _items(events["sent"]):
        yield f"message {item} was handled, though sending it was rolled back"
    for item in _items(events["fired"]) - due.keys():
        yield f"timeout {item} fired, though requesting it was rolled back"
    for item in _items(events["ran"]) - _items(events["enqueued"]):
        yield f"task {item} ran, though enqueuing it was rolled back"
