"""The messages that one run of a workflow has taken, and where a reply to each goes."""

from copy import copy
from typing import Any

from celery_sagas.api.errors import Rejected
from celery_sagas.api.message import Message
from celery_sagas.workflows import recorded_values
from celery_sagas.workflows.recorded_values import Letter, Taken
from celery_sagas.workflows.sets import steadied


class Letters:
    def __init__(self, read: recorded_values.Read) -> None:
        self._read = read
        # The one that began the run, and the one that this turn took last.
        self.first: Taken | None = None
        self.last: Taken | None = None
        # The replies to the first, and its rejection. A duplicate of that message gets the same.
        self.first_answers: list[Message | Rejected] = []
        # The positions and types of those that a ``gather`` holds. They are still in the mailbox.
        self.reserved: dict[int, str] = {}
        # Format 2 kept untaken messages in the record. They came with the inputs "start" and
        # "message", and left with "rejected". The input "moved" says that they are in the mailbox.
        self.early: list[tuple[Message, Letter]] = []
        self._by_identity: dict[int, Taken] = {}

    @property
    def has_taken_others(self) -> bool:
        return self.count > 1

    @property
    def count(self) -> int:
        return len(self._by_identity)

    def read(self, letter: Letter) -> Message:
        return steadied(self._read(*letter[:2]))

    def start(self, letter: Letter, early: list[Letter] | None = None) -> Taken:
        self.early = [(self.read(each), each) for each in early or ()]
        self.first = self.take(self.read(letter), letter)
        return self.first

    def take(self, message: Message, letter: Letter) -> Taken:
        self.last = self._by_identity[id(message)] = Taken(message, letter, self.count)
        if self.last.position is not None:
            self.reserved[self.last.position] = letter[0]
        return self.last

    def release(self, taken: Taken) -> None:
        self.reserved.pop(taken.position or 0, None)

    def answered(self, method: str, arguments: Any, to: object, own: Taken | None) -> Taken | None:
        """The message that a reply or a rejection is for: ``to``, or else its part's own."""
        found = own if to is None else self._by_identity.get(id(to))
        is_new = type(arguments[0]) not in map(type, self.first_answers)
        if method in ("reply", "reject") and found is self.first and is_new:
            self.first_answers.append(copy(arguments[0]) if method == "reply" else arguments[0])
        return found

    def add_early(self, message: Message, letter: Letter) -> bool:
        """Returns False for a later format's letter, which the code was waiting for."""
        if is_early := recorded_values.position_of(letter) is None:
            self.early.append((message, letter))
        return is_early

    def take_early(self, cls: type[Message]) -> tuple[Message, Letter] | None:
        at = next((n for n, (each, _) in enumerate(self.early) if isinstance(each, cls)), None)
        return None if at is None else self.early.pop(at)

    def forget_early(self, place: int | None = None) -> None:
        del self.early[slice(None) if place is None else place]
