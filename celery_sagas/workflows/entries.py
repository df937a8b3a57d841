"""One turn's entries: written as the code runs live, and compared with the code in a replay.

An entry is ``[kind, label, data]``, and then what ``digests.of_wait`` gave, if anything. There is
one for each await and each withdrawal. A part that loses and is left to finish its clean-up has
``["spared", None, its place among the turn's losers]``, which counts as a withdrawal does. The
other kinds are notes, which the code need not repeat.
"""

from collections import deque
from itertools import takewhile
from typing import Any

from celery_sagas.api.flow import Wait
from celery_sagas.steps.record import NOTES

Entry = list[Any]


class Entries:
    def __init__(self, recorded: list[Entry]) -> None:
        self.all = list(recorded)
        self._unread = deque(recorded)
        # How many awaits and withdrawals have been passed, and how much was sent since the last.
        self.count = self.sent = 0

    def write(self, *entry: Any) -> None:
        self.all.append(list(entry))

    def upcoming(self) -> Entry | None:
        """The next await or withdrawal that is still to be replayed."""
        return next((each for each in self._unread if each[0] not in NOTES), None)

    def read(self) -> list[Entry]:
        """Move past the next await or withdrawal. Returns the notes before it."""
        notes = []
        while (entry := self._unread.popleft())[0] in NOTES:
            notes.append(entry)
        return notes

    def is_at_cut(self) -> bool:
        """Whether the next await or withdrawal was the first after a cut."""
        notes = takewhile(lambda each: each[0] in NOTES, self._unread)
        return any(each[0] == "retried" for each in notes)

    def has_changed(self, name: str) -> bool:
        """Whether the code that ran this part of the turn had the change."""
        part = takewhile(lambda each: each[0] != "retried", self._unread)
        return any(each[:2] == ["changed", name] for each in part)


def before(entries: list[Entry], count: int) -> list[Entry]:
    """The entries up to, and not including, the await or withdrawal after that many."""
    places = [n for n, each in enumerate(entries) if each[0] not in NOTES]
    kept = entries[: places[count]] if count < len(places) else entries
    # An earlier cut at the same place is forgotten too.
    return kept[:-1] if kept and kept[-1][0] == "retried" else kept


def described(entry: Entry) -> str:
    kind, label = entry[:2]
    if kind == "withdrawn":
        return f"the withdrawal of {label or 'a sleep'}"
    if kind == "spared":
        return "a losing part that finishes its clean-up"
    return f'{kind} "{label}"' if label else str(kind)


def difference(
    entry: Entry | None, kind: str, wait: Wait[Any], digest: str | None
) -> tuple[str, str] | None:
    """What the record has and what the code asks for, unless those are the same."""
    asked = f"asks for {described([kind, wait.label])} at {wait.where}"
    if entry is None:
        return "nothing more before its next input", asked
    named = wait.given.get("cls") or wait.given.get("target")
    names = getattr(named, "__stored_names__", (wait.label,))
    is_unnamed = wait.kind == "sleep" and None in (entry[1], wait.label)
    if entry[0] != kind or not (is_unnamed or entry[1] in names):
        return described(entry), asked
    if len(entry) < 4 or entry[3] == digest or not wait.given.get("strict", True):
        return None
    if kind in ("call", "step"):
        return described(entry), f"gives it other arguments at {wait.where}"
    return f"{described(entry)} until {entry[3]}", f"{asked}, until {digest or 'after a delay'}"
