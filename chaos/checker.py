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
called     like "enqueued", but a saga waits for the task's outcome
answered   the saga's wait ended; `note` is the task's result, which is the item, or else the reason
started    a run of that task or of its replacement began, some time after `due`
stopped    a cancel of that call had been committed by `at`
lined-up   a message was accepted for an ordered saga, after those of earlier entries
looks-up   a message was accepted that finds its saga by a lookup
begun      an order or a workflow was accepted, which must end with `note`
regretted  it was told to abort, and so must end with "aborted" instead
stepped    its first step drew the ticket in `note`
did        one of its tasks had its effect; the item says which
undid      the undo of that task had its effect
ended      it ended, with the result in `note`
counted    a limited task saw so many live leases in each share of its limit
edited     a handler enqueued a debounced task, under the key in `saga`
indexed    a run for that key began by seeing so many edits, and so many published tasks of the key
metered    a task of the share in `saga` started, some time after `due`
held       that share was backed off or paused, from the time in `note` at the latest until `due`
inlined    the task named in `saga` ran with no message, under the id in the item
           (`note` is new for each run)
"""

from __future__ import annotations

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from chaos.ledger import Entry

Events = dict[str, list[Entry]]

PLACES, PLACES_PER_SHARE = 3, 1
EVERYONE = "everyone"
# How the names of the tasks that are ever called with inline=True begin.
_CALLED_INLINE = ("chaos.label", "chaos.charge", "chaos.square", "chaos.errands.")

#: The findings that more time may yet clear.
UNFINISHED = ("lost", "waiting", "stranded", "parked")


@dataclass
class Verdict:
    messages: int
    timeouts: int
    tasks: int
    orders: int
    workflows: int
    cancels: int
    inline: int
    findings: dict[str, list[str]]

    @property
    def is_clean(self) -> bool:
        return not any(self.findings.values())

    def shows(self, kind: str, pattern: str) -> bool:
        return any(re.search(pattern, finding) for finding in self.findings[kind])


def check(entries: Iterable[Entry]) -> Verdict:
    events: Events = defaultdict(list)
    for entry in entries:
        events[entry.event].append(entry)
    due = _due_times(events)
    return Verdict(
        messages=len(_items(events["handled"])),
        timeouts=len(_items(events["fired"])),
        tasks=len(_items(events["ran"])) + len({e[:3] for e in events["did"] + events["undid"]}),
        orders=len(_items(events["ended"]) - _items(events["stepped"])),
        workflows=len(_items(events["ended"]) & _items(events["stepped"])),
        cancels=len(_items(events["stopped"])),
        inline=len(_items(events["inlined"])),
        findings={
            "lost": [*_lost(events, due)],
            "doubled": [*_doubled(events)],
            "early": [*_early(events, due)],
            "overtaking": [*_overtaking(events, due)],
            "overlapping": [*_overlapping(events)],
            "uncommitted": [*_uncommitted(events, due)],
            "waiting": [*_waiting(events)],
            "after cancel": [*_after_cancel(events)],
            "over limit": [*_over_limit(events)],
            "not unique": [*_not_unique(events)],
            "while held": [*_while_held(events)],
            "not undone": [*_not_undone(events)],
            "wrong result": [*_wrong_results(events)],
            "out of order": [*_out_of_order(events)],
            "stranded": [*_stranded(events)],
            "wrongly inline": [*_wrongly_inline(events)],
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


def never_inline(verdict: Verdict) -> Iterator[str]:
    """A call that falls back to the broker ends in the same way, so nothing else would show it."""
    if not verdict.inline:
        yield "no call ran inline"


def _items(entries: list[Entry]) -> set[str]:
    return {entry.item for entry in entries}


def _tasks(events: Events) -> set[str]:
    return _items(events["enqueued"] + events["called"])


def _due_times(events: Events) -> dict[str, float]:
    """When each timeout should fire, after its last change. Cancelled means never."""
    due = {entry.item: entry.due for entry in events["handled"] if entry.due is not None}
    due |= {entry.item: entry.due for entry in sorted(events["moved"], key=lambda e: e.step)}
    return due | dict.fromkeys(_items(events["cancelled"]), math.inf)


def _lost(events: Events, due: dict[str, float]) -> Iterator[str]:
    for item in _items(events["sent"]) - _items(events["handled"] + events["looks-up"]):
        yield f"message {item} was never handled"
    for item in due.keys() - _items(events["fired"]):
        if due[item] != math.inf:
            yield f"timeout {item} never fired"
    for item in _tasks(events) - _items(events["ran"] + events["stopped"]):
        yield f"task {item} never ran"
    seen = {(entry.item, int(entry.note.split()[0])) for entry in events["indexed"]}
    for key, edits in Counter(entry.saga for entry in events["edited"]).items():
        if (key, edits) not in seen:
            yield f"no task of {key} ran after its last edit"


def _doubled(events: Events) -> Iterator[str]:
    for event in "handled", "fired", "stepped", "ended", "answered":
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
    for item in _items(events["ran"] + events["started"]) - _tasks(events):
        yield f"task {item} ran, though enqueuing it was rolled back"


def _waiting(events: Events) -> Iterator[str]:
    for item in _items(events["begun"]) - _items(events["ended"]):
        yield f"{item} never ended"
    for item in _items(events["called"]) - _items(events["answered"]):
        yield f"call {item} had no outcome"


def _after_cancel(events: Events) -> Iterator[str]:
    stopped = {entry.item: entry.at for entry in events["stopped"]}
    unstarted = {entry.item for entry in events["answered"] if entry.note == "unstarted"}
    for entry in events["started"]:
        if entry.item in unstarted:
            yield f"task {entry.item} started, though its cancel said that it never would"
        elif (late := entry.due - stopped.get(entry.item, math.inf)) > 0:
            yield f"task {entry.item} started at least {late:.3f} s after its cancel"


def _over_limit(events: Events) -> Iterator[str]:
    for entry in events["counted"]:
        shares = [int(count) for count in entry.note.split()]
        if sum(shares) > PLACES or max(shares, default=0) > PLACES_PER_SHARE:
            yield f"{entry.item} ran while its limit's shares had {shares} live leases"


def _not_unique(events: Events) -> Iterator[str]:
    for entry in events["indexed"]:
        if (count := int(entry.note.split()[1])) > 1:
            yield f"{entry.item} had {count} tasks under way"


def _while_held(events: Events) -> Iterator[str]:
    for hold in events["held"]:
        since = float(hold.note)
        for entry in events["metered"]:
            if hold.saga in (entry.saga, EVERYONE) and since < entry.due and entry.at < hold.due:
                yield f"task {entry.item} started during a {hold.item}"


def _not_undone(events: Events) -> Iterator[str]:
    aborted = {entry.item for entry in events["ended"] if entry.note == "aborted"}
    # A task that lost its lease may have its effect again at any time, so the first one counts.
    done = {(entry.saga, entry.item): entry.at for entry in reversed(events["did"])}
    undone = {(entry.saga, entry.item): entry.at for entry in events["undid"]}
    for (saga, task), at in done.items():
        if saga in aborted and undone.get((saga, task), -math.inf) < at:
            yield f"{saga} was aborted, and its {task} was not undone"


def _wrong_results(events: Events) -> Iterator[str]:
    expected = {entry.item: entry.note for entry in events["begun"]}
    expected |= dict.fromkeys(_items(events["regretted"]), "aborted")
    tickets = {entry.item: entry.note for entry in events["stepped"]}
    undone = {entry.saga for entry in events["undid"]}
    for entry in events["ended"]:
        right = expected.get(entry.item, "nothing").format(ticket=tickets.get(entry.item))
        if entry.note != right:
            yield f"{entry.item} ended with {entry.note!r}, not {right!r}"
        elif right != "aborted" and entry.item in undone:
            yield f"{entry.item} was undone, though it completed"
    stopped = _items(events["stopped"])
    for entry in events["answered"]:
        if entry.note != entry.item and entry.item not in stopped:
            yield f"call {entry.item} ended with {entry.note!r}"


def _out_of_order(events: Events) -> Iterator[str]:
    steps = {entry.item: entry.step for entry in events["handled"]}
    previous: dict[str, str] = {}
    for entry in events["lined-up"]:
        if entry.item in steps:
            if (older := previous.get(entry.saga)) and steps[older] > steps[entry.item]:
                yield f"{entry.item} was handled before {older}"
            previous[entry.saga] = entry.item


def _wrongly_inline(events: Events) -> Iterator[str]:
    runs = Counter((task, item) for _, item, task, *_ in {e[:6] for e in events["inlined"]})
    for task, item in runs:
        if not task.startswith(_CALLED_INLINE):
            yield f"{task} {item} ran inline, though no call asked for that"
    # Retries, replacements and reruns keep the id, and go through the broker.
    for item, times in Counter(item for _, item in runs.elements()).items():
        if times > 1:
            yield f"task {item} ran inline {times} times"


def _stranded(events: Events) -> Iterator[str]:
    handled, started = _items(events["handled"]), {entry.saga for entry in events["handled"]}
    for entry in events["looks-up"]:
        if entry.saga in started and entry.item not in handled:
            yield f"message {entry.item} never reached {entry.saga}"
