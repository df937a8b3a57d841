"""One run of ``explore``: what could happen next, and making just that happen."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from copy import copy
from datetime import datetime
from functools import partial
from typing import NamedTuple

from celery_sagas.api.context import Context
from celery_sagas.api.ids import new_id
from celery_sagas.api.message import Message
from celery_sagas.api.stored import stored_name
from celery_sagas.engine.writes import LEASE
from celery_sagas.tasks import admission, publishing
from celery_sagas.testing import views
from celery_sagas.testing.driver import Driver
from celery_sagas.testing.stubs import Answer

RETRIED, LOST = ", retried", " runs and is lost"


class Move(NamedTuple):
    label: str
    make: Callable[[], None]
    # "due" is work that workers would now be doing; a run may end with an "extra" unmade.
    kind: str


class Overtaking(Exception):
    """The engine kept a timeout behind an older message, so this ordering cannot happen."""


class RolledBack(Exception):
    """Raised after a handler has run, to have it retried."""


class Moves:
    def __init__(
        self,
        driver: Driver,
        send: Callable[[Message], str],
        messages: Sequence[Message],
        timeouts: Sequence[type[Message]],
        duplicates: int,
        retries: int,
        losses: int,
    ) -> None:
        self._driver, self._runtime, self._send = driver, driver.runtime, send
        labels = _numbered(type(message).__name__ for message in messages)
        self._unsent = dict(zip(labels, messages, strict=True))
        self._sent: dict[str, Message] = {}
        self._may_fire = [stored_name(cls) for cls in timeouts]
        self._duplicates, self._retries, self._losses = duplicates, retries, losses
        self._roll_back = False
        # A copy, since the registry may be the app's own.
        self._runtime.registry = registry = copy(self._runtime.registry)
        registry.middleware = [self._maybe_roll_back, *registry.middleware]

    def possible(self) -> dict[str, Move]:
        moves = [*self._sends(), *self._stored(), *self._answers()]
        labels = _numbered(move.label for move in moves)
        found = dict(zip(labels, moves, strict=True))
        if self._retries:
            for label, move in list(found.items()):
                found[label + RETRIED] = move._replace(make=partial(self._retried, move))
        return found

    def _sends(self) -> Iterator[Move]:
        for label in self._unsent:
            yield Move(label, partial(self._first_send, label), "awaited")
        for label in self._sent if self._duplicates else ():
            yield Move(f"{label} again", partial(self._second_send, label), "extra")

    def _answers(self) -> Iterator[Move]:
        at = self._admit()
        for answer in self._driver.stubs.answers():
            yield Move(f"{answer.task.name} answers", partial(self._answer, answer), "due")
            if self._losses and "call" in answer.address:
                yield Move(answer.task.name + LOST, partial(self._lose, answer), "extra")
        if at is not None:
            yield Move("a limit's rate allows more", partial(self._driver.move_to, at), "due")

    def _admit(self) -> datetime | None:
        count, again = admission.admit(self._runtime)
        if count:
            publishing.publish_due(self._runtime)
        return again

    def _lose(self, answer: Answer) -> None:
        self._losses -= 1
        self._driver.stubs.kill(answer, self._driver.clock.now, ran=True)
        self._driver.recover()
        publishing.publish_due(self._runtime)

    def _stored(self) -> Iterator[Move]:
        """What is due, and what is next in time if the run still waits for something timed."""
        now = self._driver.clock.now
        timed = [
            (row.available_at or now, row.type, "is handled", row.message_id, row.seq)
            for row in views.unfinished(self._runtime)
            if row.kind != "timeout" and not self._driver.has_no_receiver(row)
            if not (row.held and (row.available_at or now) > now)
        ]
        timed += [
            (row.due_at, row.type, "fires", row.trigger_id, 0)
            for row in views.pending_timeouts(self._runtime)
        ]
        later = [(at, name) for at, name, *_ in timed if at > now]
        waiting = any(name in self._may_fire for _, name in later)
        next_time = min(later)[0] if waiting else None
        # Time cannot pass a timeout that is due, but it can pass a message that is slow.
        if any(at <= now and verb == "fires" for at, _, verb, *_ in timed):
            next_time = None
        for at, name, verb, message_id, seq in timed:
            if at <= now or at == next_time:
                make = partial(self._at, at, name, message_id, seq)
                yield Move(f"{name} {verb}", make, "due" if at <= now else "awaited")

    def _first_send(self, label: str) -> None:
        self._sent[label] = self._unsent.pop(label)
        self._handle(self._send(self._sent[label]))

    def _second_send(self, label: str) -> None:
        self._duplicates -= 1
        self._handle(self._send(self._sent[label]))

    def _answer(self, answer: Answer) -> None:
        self._driver.stubs.give(answer)
        self._handle(answer.task.id)

    def _at(self, moment: datetime, name: str, message_id: str, seq: int) -> None:
        if moment > self._driver.clock.now and name in self._may_fire:
            self._may_fire.remove(name)
        self._driver.move_to(moment)
        while self._driver.dispatcher.tick():
            pass
        self._handle(message_id, seq)

    def _retried(self, move: Move) -> None:
        self._retries -= 1
        self._roll_back = True
        move.make()
        self._roll_back = False

    def _maybe_roll_back(self, _: Message, ctx: Context, call_next: Callable[[], None]) -> None:
        call_next()
        if self._roll_back:
            self._roll_back = False
            raise RolledBack("explore has the handler run again")

    def _handle(self, message_id: str, seq: int = 0) -> None:
        """Claim that row alone, whatever is older, and give it to the engine."""
        driver, token = self._driver, new_id()
        rows = views.unfinished(self._runtime)
        seqs = [r.seq for r in rows if r.message_id == message_id and seq in (0, r.seq)]
        if not seqs:
            return  # It was routed to another endpoint.
        with self._runtime.transaction() as store:
            store.messages.update(seqs, token=token, claims=1, leased_until=store.now() + LEASE)
            claimed = store.messages.get(seqs)
        driver.handle_claimed(token, *claimed)
        recorder = driver.recorder
        recorder.errors = [each for each in recorder.errors if not isinstance(each, RolledBack)]
        driver.raise_first_error()
        if any(row.deferrals for row in views.unfinished(self._runtime) if row.seq in seqs):
            raise Overtaking


def _numbered(labels: Iterable[str]) -> Iterator[str]:
    seen: Counter[str] = Counter()
    for label in labels:
        seen[label] += 1
        yield label if seen[label] == 1 else f"{label} #{seen[label]}"
