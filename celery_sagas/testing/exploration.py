"""``explore``: running a saga through every ordering of its messages and timeouts."""

import json
import random
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from celery_sagas.api import times
from celery_sagas.api.errors import InvalidArgument
from celery_sagas.api.message import Message, check_message
from celery_sagas.testing.driver import EndlessLoop
from celery_sagas.testing.harness import Harness
from celery_sagas.testing.moves import LOST, RETRIED, Moves, Overtaking
from celery_sagas.testing.parts import UnderTest

Check = Callable[[Harness], object]
Ordering = tuple[str, ...]

_LONGEST_ORDERING = 200


@dataclass(frozen=True)
class Exploration:
    """Says how many orderings ``explore`` ran without breaking a check."""

    orderings: int
    # False if there were more orderings than the limit, and a sample was run.
    exhaustive: bool
    seed: int

    def __str__(self) -> str:
        if self.exhaustive:
            return f"explore ran all {self.orderings:,} orderings."
        return (
            f"explore ran a sample of {self.orderings:,} orderings (seed={self.seed}), since "
            "there are more than its limit."
        )


class InvariantBroken(AssertionError):
    """Raised by ``explore`` if an ordering broke a check, or made a handler raise."""

    def __init__(self, text: str, ordering: Sequence[str] = ()) -> None:
        super().__init__(text)
        # Give this to explore as replay=.
        self.ordering = list(ordering)


def explore(
    *sagas_and_handlers: UnderTest,
    messages: Sequence[Message] = (),
    timeouts: Sequence[type[Message]] = (),
    invariant: Check | None = None,
    at_end: Check | None = None,
    setup: Callable[[Harness], object] | None = None,
    duplicates: int = 1,
    retries: int = 1,
    losses: int = 1,
    limit: int = 1000,
    seed: int = 0,
    replay: Sequence[str] | None = None,
    **options: Any,
) -> Exploration:
    """Run every ordering on a fresh harness, and raise for the shortest that breaks a check.

    Messages that handlers send to each other, and the answers of stubs, are reordered too.
    Orderings that the guarantees rule out are skipped. Other keywords go to ``Harness``.

    - ``setup`` runs first on each harness. Reset your own mocks there too.
    - Each of ``messages`` is sent once.
    - Each class in ``timeouts``, of a timeout or a delayed message, may fall due once for each
      mention. Whatever is due sooner happens first. ``TaskFailed`` stands for a call's timeout.
    - ``invariant`` is checked whenever no work is in flight, and ``at_end`` once everything has
      happened. A check fails by raising, or by returning something false other than None. A
      handler's exception is a failure too.
    - Up to ``duplicates`` messages come again under a new id, as a repeated webhook does. Use 0 if
      senders pass ``message_id=``.
    - Up to ``retries`` handlers are rolled back and run again, which finds effects outside the
      transaction. Up to ``losses`` stubbed tasks run, but die with their worker.
    - Past ``limit`` orderings, a sample is run, chosen by ``seed``. The result says which it was.
    - ``replay``, which the error gives, runs one ordering alone.
    """
    __tracebackhide__ = True
    _check_arguments(
        messages, timeouts, invariant or at_end, limit, duplicates, min(retries, losses)
    )
    # The same clock for each run, and a retry that needs no wait.
    options = {"now": times.utc_now().replace(microsecond=0), **options}
    options["sagas_immediate_retries"] = 1
    scenario = _Scenario(
        lambda: Harness(*sagas_and_handlers, **options),
        lambda harness: Moves(
            harness._driver, harness.send, messages, timeouts, duplicates, retries, losses
        ),
        setup,
        invariant,
        at_end,
    )
    if replay is not None:
        if failure := scenario.run(_Script(replay)):
            raise failure.report("The replayed ordering")
        return Exploration(1, False, seed)
    tree = _Tree(seed)
    if failure := tree.search(scenario, limit):
        # What is left of the tree is now only the shorter orderings.
        while shorter := tree.search(scenario, limit):
            failure = shorter
        sample = f" in a sample (seed={seed})"
        raise failure.report(f"The shortest ordering{'' if tree.exhausted else sample}")
    if tree.is_empty:
        raise InvalidArgument("Nothing can happen. Give messages=, or a setup= with timeouts=.")
    result = Exploration(tree.orderings, tree.exhausted, seed)
    print(result)
    return result


@dataclass
class _Failure:
    ordering: Ordering
    error: Exception
    timeline: str

    def report(self, subject: str) -> InvariantBroken:
        steps = "".join(f"  {n}. {step}\n" for n, step in enumerate(self.ordering, 1))
        broken = InvariantBroken(
            f"{subject} that fails:\n{steps}{type(self.error).__name__}: {self.error}\n\n"
            f"{self.timeline}\n\nTo run it alone, add replay={json.dumps(self.ordering)}",
            self.ordering,
        )
        broken.__cause__ = self.error
        return broken


class _Tree:
    """Chooses orderings at random, never one twice: all of them, given enough runs."""

    def __init__(self, seed: int) -> None:
        self._random = random.Random(seed)
        self._done: set[Ordering] = set()
        self._branches: dict[Ordering, list[str]] = {}
        self._shortest = float("inf")
        self._last: Ordering = ()
        self.orderings = 0

    @property
    def exhausted(self) -> bool:
        return () in self._done

    @property
    def is_empty(self) -> bool:
        return not self._branches[()]

    def search(self, scenario: "_Scenario", limit: int) -> _Failure | None:
        for _ in range(limit):
            if self.exhausted:
                break
            failure = scenario.run(self)
            if failure:
                self._shortest = _length(failure.ordering)
            self._close(self._last)
            if failure:
                return failure
        return None

    def choose(self, so_far: Ordering, labels: list[str]) -> str | None:
        self._branches[so_far], self._last = labels, so_far
        self.orderings += not labels
        if not (untried := self._untried(so_far)):
            return None
        self._last = (*so_far, self._random.choice(untried))
        return self._last[-1]

    def _untried(self, node: Ordering) -> list[str]:
        children = ((*node, label) for label in self._branches[node])
        return [c[-1] for c in children if c not in self._done and _length(c) < self._shortest]

    def _close(self, node: Ordering) -> None:
        self._done.add(node)
        while node and not self._untried(node := node[:-1]):
            self._done.add(node)


class _Script:
    def __init__(self, steps: Sequence[str]) -> None:
        self._steps = steps

    def choose(self, so_far: Ordering, labels: list[str]) -> str | None:
        step = self._steps[len(so_far)] if len(so_far) < len(self._steps) else None
        if step is not None and step not in labels:
            raise InvalidArgument(
                f"Step {len(so_far) + 1} of replay=, {step!r}, cannot happen there. "
                f"These can: {labels}."
            )
        return step


@dataclass
class _Scenario:
    new_harness: Callable[[], Harness]
    new_moves: Callable[[Harness], Moves]
    setup: Callable[[Harness], object] | None
    invariant: Check | None
    at_end: Check | None

    def run(self, chooser: _Tree | _Script) -> _Failure | None:
        with self.new_harness() as harness:
            if self.setup:
                self.setup(harness)
            with harness._driver.paused():
                return self._play(harness, chooser)

    def _play(self, harness: Harness, chooser: _Tree | _Script) -> _Failure | None:
        moves = self.new_moves(harness)
        possible = moves.possible()
        ordering: Ordering = ()
        while label := chooser.choose(ordering, list(possible)):
            ordering += (label,)
            if len(ordering) > _LONGEST_ORDERING:
                raise EndlessLoop(
                    f"An ordering passed {_LONGEST_ORDERING} steps, so a saga seems to loop for "
                    f"ever. It ends with {list(ordering[-6:])}."
                )
            try:
                possible[label].make()
                possible = moves.possible()
                self._check(harness, {move.kind for move in possible.values()})
            except Overtaking:
                break
            except Exception as error:
                return _Failure(ordering, error, harness.timeline())
        return None

    def _check(self, harness: Harness, remaining: set[str]) -> None:
        if "due" in remaining:
            return
        for check in (self.invariant, None if "awaited" in remaining else self.at_end):
            if check and (verdict := check(harness)) is not None and not verdict:
                raise AssertionError(f"{getattr(check, '__name__', check)} returned {verdict!r}")


def _length(ordering: Iterable[str]) -> int:
    return sum(2 if step.endswith(RETRIED) or LOST in step else 1 for step in ordering)


def _check_arguments(
    messages: Any, timeouts: Any, check: Check | None, limit: int, duplicates: int, retries: int
) -> None:
    if not (isinstance(messages, Sequence) and isinstance(timeouts, Sequence)):
        raise InvalidArgument("messages= and timeouts= each take a list.")
    for message in messages:
        check_message(message)
    if not all(isinstance(cls, type) and issubclass(cls, Message) for cls in timeouts):
        raise InvalidArgument("timeouts= takes the classes of the timeouts that may fire.")
    if check is None:
        raise InvalidArgument("There is nothing to check. Give invariant=, at_end= or both.")
    if limit < 1 or duplicates < 0 or retries < 0:
        raise InvalidArgument("limit= counts from 1, and duplicates=, retries= and losses= from 0.")
