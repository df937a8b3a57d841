"""Driving a workflow's coroutine by hand, one turn at a time, live or from its record.

A turn is ``{"at": time, "in": input, "did": entries}``. An input is one of ``["start", letter]``,
``["message", letter]``, ``["due", timeout id]``, ``["cancelled", timeout id]``,
``["aborted"]``, which the numbers of the awaits that it spares may follow, ``["again", number]``,
``["outcome", number, succeeded, body]``, which "unknown" may follow, and
``["late", body, call id]``, the success of a call that an error had withdrawn.
``recorded_values`` explains letters, and ``letters`` the inputs that only format 2 has.

A replay ignores the two keys that are there for ``steps``. "of" has facts about each new await,
such as its place in the code, and "ran" has the times of the call whose outcome is the input.
"""

import sys
from collections.abc import Callable, Iterator
from contextvars import Context
from datetime import datetime
from functools import partial
from random import Random
from typing import Any, NoReturn, Protocol
from uuid import UUID

from celery_sagas.api.errors import InvalidArgument, RecordMismatch, Unrecoverable
from celery_sagas.api.flow import Abort, Cancelled, Flow, Restart, SleepCancelled, Wait, discard
from celery_sagas.api.message import Message
from celery_sagas.api.workflow import Workflow
from celery_sagas.steps.record import Cut, Turn
from celery_sagas.workflows import copies, digests, entries, recorded_values, sandbox
from celery_sagas.workflows.chance import Chance, Point
from celery_sagas.workflows.changes import Changes, place_in
from celery_sagas.workflows.clean_up import is_clean_up, running_frames
from celery_sagas.workflows.entries import Entries
from celery_sagas.workflows.escapes import Origin, Origins, chain
from celery_sagas.workflows.letters import Letters
from celery_sagas.workflows.recorded_values import Letter, Taken
from celery_sagas.workflows.strands import Gain, Pending, Pendings, Strand, Strands

MOST_AWAITS = 50_000
# Code that catches everything in a loop would never finish being closed, or tried out.
_MOST_UNWINDINGS = 100


class World(Protocol):
    """Where a live turn has its effects. What is returned goes in the record."""

    now: datetime
    # How long the last step took.
    step_seconds: float

    def begin(self, pending: Pending) -> str | None:
        """Make the call or request the timeout, and return its id."""

    def is_child(self, target: Any) -> bool: ...

    def step(self, wait: Wait[Any], run: Callable[[Any], Any]) -> tuple[Any, Exception | None]: ...

    def withdraw(self, pending: Pending) -> None: ...

    def peek(self, classes: tuple[type[Message], ...], reserved: dict[int, str]) -> Letter | None:
        """The oldest such message in the mailbox, apart from those at the reserved positions."""

    def hand_over(self, gain: Gain) -> None: ...

    def drop(self, gain: Gain) -> None: ...

    def emit(self, method: str, arguments: Any, options: Any, to: Taken | None) -> None: ...


class Machine:
    """Runs one instance's coroutine. A live turn acts on a ``World``, and a replay on nothing."""

    def __init__(
        self, workflow: Workflow[..., Any], key: Any, chance: Chance, read: recorded_values.Read
    ) -> None:
        self.workflow, self.key, self.is_active = workflow, key, False
        self.now: datetime
        self.turns = self.interruptions = self.awaits = self.acts = 0
        self.pending, self.letters, self.changes = Pendings(), Letters(read), Changes()
        self.origins = Origins()
        self.fields: dict[str, Any] = {}
        # Set when the code has ended: its result, or whatever it raised.
        self.ending: tuple[Any, BaseException | None] | None = None
        # Set by a harness: everything that the code has shown of itself.
        self.trace: list[Any] | None = None
        self._chance, self.is_aborted = chance, False
        # If an abort has let clean-up finish: how many turns came before it.
        self._before_abort = 0
        # How many parts that had begun have lost in this turn.
        self._losers = 0
        self._strands, self._unwindings = Strands(self), 0
        self._strand: Strand | None = None
        self._entries = Entries([])
        # By number, what is recorded of the awaits that this turn has begun live.
        self._facts: dict[str, dict[str, Any]] = {}
        self._world: World | None = None
        # For a turn that was cut: its world, how much it had sent after its last entry, and
        # whether the values that it drew since that entry are new.
        self._after_cut: tuple[World, int, bool] | None = None
        self._is_late = self._is_tried_out = self._is_in_step = False
        # Each place at which the code has waited while handling a kind of error, and gone on.
        self._survived: set[object] = set()
        # The calls that an error has withdrawn, and that a retry would wait for again.
        self._interrupted: set[str | None] = set()
        # How many messages had been taken when this turn began.
        self._taken_before = 0
        self._fatal: Exception | None = None
        self._forgotten: str | None = None

    def play(self, given: list[Any], world: World) -> Turn | None:
        """Take a new input. Returns the turn to record, or None if nothing waited for it."""
        turn = {"at": world.now.isoformat(), "in": given, "did": []}
        return self._as_recorded(turn) if self._turn(turn, world) else None

    def resume(self, turn: Turn, sent: int, world: World, *, redraws: bool) -> Turn:
        """Replay a turn that was cut, and go on live from there. Returns the whole turn."""
        self._after_cut = world, sent, redraws
        self.replay(turn, may_end=True)
        self._after_cut = None
        return self._as_recorded(turn)

    def _as_recorded(self, turn: Turn) -> Turn:
        facts = turn.get("of", {}) | self._facts
        return turn | {"did": self._entries.all} | ({"of": facts} if facts else {})

    def replay(self, turn: Turn, *, may_end: bool = False) -> None:
        if not self._turn(turn, None):
            self._mismatch(f"an input of the kind {turn['in'][0]!r}", "does not wait for it")
        left = self._entries.upcoming()
        if self.ending and (left or not may_end):
            error = self.ending[1]
            has = entries.described(left) if left else "it still waiting"
            self._mismatch(has, f"raises {sandbox.raised_at(error)}" if error else "ends", error)
        if left:
            self._mismatch(entries.described(left), "waits for " + "; ".join(self.waits()))

    def waits(self) -> Iterator[str]:
        for each in self.pending:
            wait = each.wait
            named = f' "{each.name}"' if each.name and wait.kind != "sleep" else ""
            yield f"{entries.described([wait.kind, wait.label])}{named} at {wait.where}"

    def held_up(self) -> Origin | None:
        """An error of this turn that an await is holding up, unless it is known to get caught."""
        return next((each for each, where in self._held_up() if where not in self._survived), None)

    def would_escape(self, error: Exception) -> bool:
        """Give the clean-up's awaits None, with no effect. The machine is of no use afterwards."""
        self._is_tried_out = True
        sandbox.silence_replays()
        for _ in range(_MOST_UNWINDINGS):
            if not any(error in chain(each) for each in self._strands.errors()):
                break
            for pending in [each for each in self.pending if self._cleans_up(each.strand)]:
                self._resume(pending, None)
            self._run_ready()
        self._is_tried_out, raised = False, self.ending and self.ending[1]
        # Clean-up that trips over the None was on its way out as well.
        return raised is error or ("NoneType" in str(raised) and error in chain(raised))

    def close(self) -> None:
        """Drop it from memory. Whatever its ``finally`` blocks then do has no effect."""
        self.is_active = False
        # The collector may call this in the middle of a change to the current context.
        Context().run(self._unwind)

    def _unwind(self) -> None:
        with sandbox.entered(self.workflow.__name__, lambda _: None, is_replay=True):
            self._strands.close()
        self.pending, self.origins, self._strand = Pendings(), Origins(), None

    # What a flow asks of it

    @property
    def random(self) -> Random:
        return self._chance.generator(self.awaits)

    def uuid(self) -> UUID:
        return self._chance.uuid(self.awaits, is_replayed=not self._is_in_step)

    def emit(self, method: str, *arguments: Any, **options: Any) -> None:
        if not self.is_active or self._strand is None:
            return
        strand = self._strand
        if not self._is_in_step and strand.is_overdue(running_frames):
            strand.note_cancelled()
            self.interruptions += 1
            raise Cancelled
        if self.trace is not None:
            self.trace.append([f"flow.{method}", sandbox.plain([arguments, options])])
        self._note(sys.exc_info()[1])
        world = self._live(at_entry=False) or self._resending()
        self.acts, self._entries.sent = self.acts + 1, self._entries.sent + 1
        self._renew_chance()
        to = self.letters.answered(method, arguments, options.get("to"), self._strand.taken)
        if world is not None:
            try:
                world.emit(method, arguments, options, to)
            except Exception as error:
                # A replay would not raise it, so the code must not get to catch it.
                self._fail(error)

    def changed(self, name: str) -> bool:
        def ask() -> bool:
            if self._live(at_entry=False) is None:
                return self._entries.has_changed(name)
            self._entries.write("changed", name, None)
            return True

        if not self.is_active or self._strand is None:
            return self.changes.answers.get(name, False)
        return self.changes.answer(name, self._strand, ask)

    def publish_fields(self, fields: dict[str, Any]) -> None:
        if self._is_in_step:
            raise InvalidArgument("A replay skips steps. Call flow.set after the step, not in it.")
        if self.is_active:
            self.fields |= fields
            if self.trace is not None:
                self.trace.append(["flow.set", sandbox.plain(fields)])

    def unwinds(self) -> bool:
        self._unwindings += 1
        return not self._is_tried_out and self._unwindings <= _MOST_UNWINDINGS

    def forget(self, wait: Wait[Any]) -> None:
        if self.is_active:
            self._forgotten = self._forgotten or f"{wait!r} at {wait.where}"

    # What its strands ask of it

    def withdraw(self, pending: Pending) -> None:
        self.pending.remove(pending)
        if pending.wait.kind == "call" and _is_in_failed_join(pending.strand):
            self._interrupted.add(pending.id)
        if not self._is_tried_out:
            self._note_unwanted(pending)
            self._entry(pending.wait, "withdrawn", partial(_withdraw, pending))

    def spare(self, strand: Strand) -> bool:
        """A replay follows the record, in which earlier releases spared nothing."""
        self._losers += 1
        entry = ["spared", None, self._losers]
        if self._entries.upcoming() == entry:
            self._entries.read()
        elif (
            (self._world or self._after_cut)
            and is_clean_up(sandbox.frames(strand.coroutine))
            and self._live(at_entry=False)
        ):
            self._entries.write(*entry)
        elif not (self._is_tried_out and is_clean_up(sandbox.frames(strand.coroutine))):
            return False
        self._pass_entry()
        # It counts as an act, since an error that it holds up cannot be rolled back any more.
        strand.lost_at, self.acts = self.acts, self.acts + 1
        return True

    def hand_over(self, gain: Gain) -> None:
        if isinstance(gain, Taken):
            self.letters.release(gain)
            if self._world is not None and gain.position is not None:
                self._entries.write("taken", None, gain.position)
        if self._world is not None:
            self._world.hand_over(gain)

    def drop(self, gain: Gain) -> None:
        if isinstance(gain, Taken):
            self.letters.release(gain)
        elif self._world is not None and gain.wait.given["options"].undo is not None:
            self._entries.write("abandoned", gain.wait.label, gain.number)
        if self._world is not None:
            self._world.drop(gain)

    def _note_unwanted(self, pending: Pending) -> None:
        wait = pending.wait
        if (
            wait.kind == "call"
            and wait.given["options"].undo is not None
            and self._live(at_entry=True)
        ):
            self._entries.write("unwanted", wait.label, pending.number)

    # Turns

    def _turn(self, turn: Turn, world: World | None) -> bool:
        self._survived.update(where for _, where in self._held_up())
        self.now, self._world = datetime.fromisoformat(turn["at"]), world
        self._entries, self.origins.fresh, self._facts = Entries(turn["did"]), [], {}
        self.is_active, self._is_late, self.letters.last = True, False, None
        self._taken_before, self._losers = self.letters.count, 0
        self._renew_chance()
        try:
            if not self._deliver(*turn["in"]):
                return False
            self._run_ready()
            self.turns += 1
        finally:
            self._world, self.is_active, self._strand = None, False, None
        if self._forgotten and not (self.ending and self.ending[1]):
            raise Unrecoverable(
                f"{self._forgotten} was never awaited, so it did nothing. Add await."
            )
        if self.trace is not None:
            ended = self.ending and sandbox.plain([self.ending[0], type(self.ending[1])])
            self.trace += [
                *(e for s in self._strands for e in sandbox.variables(s.coroutine)),
                ["The result", ended],
            ]
        return True

    def _deliver(self, kind: str, *rest: Any) -> bool:
        if kind == "start":
            taken = self.letters.start(*rest)
            self._strands.start(self.workflow.begin(Flow(self), taken.message), taken)
        elif kind == "message":
            return self._deliver_message(rest[0])
        elif kind == "aborted":
            self.is_aborted, self._before_abort = True, self.turns if rest else 0
            self._strands.cancel(rest)
        elif kind in ("rejected", "moved"):
            self.letters.forget_early(*rest)
        elif kind == "late":
            if (found := self.pending.by_id.get(rest[1])) is None:
                return rest[1] in self._interrupted
            self._resume(found, *recorded_values.outcome(found.wait, True, rest[0]))
        elif kind in ("outcome", "again"):
            if (found := self.pending.by_number.get(rest[0])) is None:
                return False
            if kind == "again":
                self._start(found)
            elif found.wait.kind == "call":
                found.is_unknown = "unknown" in rest[3:]
                if found.is_unknown and self._world is not None:
                    self._note_unwanted(found)
                self._resume(found, *recorded_values.outcome(found.wait, *rest[1:3]))
            else:
                return False
        elif found := self.pending.by_id.get(rest[0]):
            self._resume(found, None, SleepCancelled(found.name) if kind == "cancelled" else None)
        else:
            return False
        return True

    def _deliver_message(self, letter: Letter) -> bool:
        message = self.letters.read(letter)
        if (found := self.pending.receiver_of(message)) is None:
            return self.letters.add_early(message, letter)
        if self._world is not None:
            self._world.withdraw(found)
        self._resume(found, self._take(found.strand, message, letter))
        return True

    def _take(self, strand: Strand, message: Message, letter: Letter) -> Message:
        strand.taken = self.letters.take(message, letter)
        strand.gains.append(strand.taken)
        return message

    def _resume(self, pending: Pending, value: Any, error: Exception | None = None) -> None:
        self.pending.remove(pending)
        pending.strand.on = None
        if error is not None:
            self.origins.note(Origin(error, Cut(self.turns), self.acts, pending))
        elif pending.wait.kind == "call":
            pending.strand.gains.append(pending)
        self._strands.ready.append((pending.strand, value, error))

    def _run_ready(self) -> None:
        ambient = sys.exc_info()[1]
        while ready := self._strands.next():
            self._advance(*ready, ambient)

    def _advance(
        self, strand: Strand, value: Any, error: BaseException | None, ambient: object
    ) -> None:
        given = (value, error) if sandbox.has_begun(strand.coroutine) else None
        self._strand, wait = strand, None
        strand.part = strand.handling = None
        if isinstance(error, Cancelled):
            strand.note_cancelled()
        self.interruptions += error is not None
        try:
            with sandbox.entered(self.workflow.__name__, self._fail, is_replay=self._world is None):
                wait = strand.variables.run(strand.coroutine.send, given)
        except StopIteration as stop:
            self._finish(strand, stop.value, None)
        except (Exception, Restart, Cancelled) as raised:
            if self._fatal is None and (advice := sandbox.advice(self.workflow.__name__, raised)):
                self._fatal = advice
            self._finish(strand, None, raised)
        else:
            if not isinstance(wait, Wait) or wait.is_awaited:
                self._fatal = sandbox.foreign_await(self.workflow.__name__, wait, strand.coroutine)
        if self._fatal is not None and not self._is_tried_out:
            raise self._fatal
        if isinstance(wait, Wait):
            handling, wait.is_awaited, wait.handling = wait.handling, True, None
            strand.handling = None if handling is ambient else handling
            self._note(strand.handling)
            self._begin(strand, wait)

    def _finish(self, strand: Strand, result: Any, error: BaseException | None) -> None:
        if self._fatal is not None:
            return
        self._note(error)
        is_failure = isinstance(error, Exception) and not isinstance(error, Abort)
        if error is not None and is_failure:
            origin = self.origins.of(error)
            if origin.cut.turn < self._before_abort or origin.acts < (strand.lost_at or 0):
                # It led to the clean-up that was spared, and is no failure of that clean-up.
                error = Cancelled()
        self.interruptions += strand.join is not None
        self._strands.finish(strand, result, error)
        if strand.join is None:
            self.ending = result, error

    # Errors

    def _cut_here(self) -> Cut:
        return Cut(self.turns, self._entries.count, self._entries.sent)

    def _note(self, error: BaseException | None) -> None:
        if isinstance(error, Exception):
            self.origins.note_raised(error, self._cut_here(), self.acts, self._just_taken())

    def _just_taken(self) -> Taken | None:
        """Return the message that the running part took last, if it took it in this turn."""
        taken = self._strand.taken if self._strand else None
        return taken if taken and taken.order >= self._taken_before else None

    def _held_up(self) -> Iterator[tuple[Origin, object]]:
        for origin in self.origins.fresh:
            if any(each is origin.error for each in self._strands.errors()):
                cleaning = (each for each in self._strands if each.handling is not None)
                yield origin, (type(origin.error), frozenset(map(place_in, cleaning)))

    def _cleans_up(self, strand: Strand) -> bool:
        join = strand.join
        return strand.handling is not None or bool(
            join and (join.outcome or self._cleans_up(join.owner))
        )

    def _mismatch(self, recorded: str, asked: str, cause: BaseException | None = None) -> NoReturn:
        raise RecordMismatch(
            f"{self.workflow.__name__} no longer matches the record of {self.key!r}. At await "
            f"{self.awaits} the record has {recorded}, but the code {asked}. Put the old code "
            'back, or keep it for old instances with "if flow.changed(name):" or version=. Then '
            "retry."
        ) from cause

    def _fail(self, error: Exception) -> NoReturn:
        self._fatal = self._fatal or error
        raise error

    # Awaits

    def _begin(self, strand: Strand, wait: Wait[Any]) -> None:
        if strand.is_overdue(sandbox.frames):
            discard(wait)
            self._strands.ready.appendleft((strand, None, Cancelled()))
            return
        if wait.kind in ("gather", "first"):
            self._strands.fork(strand, wait.given.pop("parts"), is_first=wait.kind == "first")
            return
        self.awaits, self.acts = self.awaits + 1, self.acts + 1
        self._chance.drop_generator()
        if self.awaits > MOST_AWAITS:
            raise recorded_values.too_long(self.workflow.__name__, f"{MOST_AWAITS:,} awaits")
        if self.trace is not None:
            self.trace.append([f"{wait!r} at {wait.where}", sandbox.plain(wait.given)])
        if self._is_tried_out:
            self._wait(strand, wait)
        elif wait.kind == "step":
            self._strands.ready.appendleft((strand, *self._step(strand, wait)))
        elif wait.kind == "receive" and self.is_aborted:
            self._entry(wait, "receive", lambda _: None)
            self._strands.ready.appendleft((strand, None, Cancelled()))
        elif wait.kind == "receive" and (early := self._early(wait)):
            self._strands.ready.appendleft((strand, self._take(strand, *early), None))
        else:
            self._start(self._wait(strand, wait))

    def _wait(self, strand: Strand, wait: Wait[Any]) -> Pending:
        strand.on = pending = Pending(wait, strand, self.awaits)
        self.pending.add(pending)
        return pending

    def _start(self, pending: Pending) -> None:
        id = self._entry(pending.wait, pending.wait.kind, lambda world: world.begin(pending))
        self.pending.identify(pending, id)

    def _step(self, strand: Strand, wait: Wait[Any]) -> tuple[Any, Exception | None]:
        cut, acts = self._cut_here(), self.acts
        originals: list[Exception | None] = [None]

        def run(world: World) -> Any:
            step = copies.isolated(wait, strand.frames())
            self._is_in_step = True
            try:
                data, originals[0] = strand.variables.show(world.step, wait, step)
            finally:
                self._is_in_step = False
            return data

        value, error = recorded_values.step_result(wait, self._entry(wait, "step", run))
        # A step that uses the flow must leave no mark that a replay would lack.
        self.acts = acts
        self._chance.drop_generator()
        if error is not None:
            self.origins.note(Origin(error, cut, acts, None, originals[0], self._just_taken()))
        return value, error

    def _early(self, wait: Wait[Any]) -> tuple[Message, Letter] | None:
        """The message that was waiting for this ``receive``, if one was."""
        cls = wait.given["cls"]
        if not issubclass(cls, self.workflow.receives):
            raise Unrecoverable(
                f"{wait!r} at {wait.where} could never be given a message. Add {cls.__name__} to "
                f"the receives= of {self.workflow.__name__}."
            )
        self._forget_early_at_cut()
        if early := self.letters.take_early(cls):
            self._entry(wait, "receive", lambda _: None)
            return early
        if world := self._live(at_entry=True):
            # Another part may want an older message, or be about to win a race with one. This one
            # then waits, and the mail is given out in order when all the parts are waiting.
            ready = self._strands.ready
            rivals = self.workflow.receives if ready else self.pending.receiving
            is_behind = ready and ready[-1][0].part is None
            letter = None if is_behind else world.peek((cls, *rivals), self.letters.reserved)
        else:
            letter = (self._entries.upcoming() or [None] * 3)[2]
        if not isinstance(letter, list):
            return None
        message = self.letters.read(letter)
        if world and (not isinstance(message, cls) or self.pending.receiver_of(message)):
            return None
        self._entry(wait, "receive", lambda _: letter)
        return message, letter

    def _entry(self, wait: Wait[Any], kind: str, act: Callable[[World], Any]) -> Any:
        """Do it and record it; or, in a replay, see that the record has it. Returns its data."""
        digest = None if kind == "withdrawn" else digests.of_wait(wait)
        self._forget_early_at_cut()
        if world := self._live(at_entry=True):
            if self._is_late:
                self.now, self._is_late = world.now, False
                self._entries.write("retried", None, world.now.isoformat())
            sent = self._entries.sent
            self._entries.write(kind, wait.label, data := act(world), *filter(None, [digest]))
            if kind != "withdrawn":
                seconds = world.step_seconds if kind == "step" else 0
                facts: dict[str, Any] = {"where": wait.where, "sent": sent, "seconds": seconds}
                if kind == "call":
                    facts["key_from"] = self._chance.await_after_key_in(wait.given["target"])
                    facts["is_child"] = facts["key_from"] and world.is_child(wait.given["target"])
                self._facts[str(self.awaits)] = {k: v for k, v in facts.items() if v}
        else:
            entry = self._entries.upcoming()
            if (found := entries.difference(entry, kind, wait, digest)) or entry is None:
                self._mismatch(*found or ("", ""))
            for note in self._entries.read():
                self.now = datetime.fromisoformat(note[2]) if note[0] == "retried" else self.now
            data = entry[2]
        self._pass_entry()
        return data

    def _pass_entry(self) -> None:
        self._entries.count, self._entries.sent = self._entries.count + 1, 0
        self._renew_chance()

    def _renew_chance(self) -> None:
        if self._chance.ahead:
            passed = self._entries
            self._chance.reach(Point(self.awaits, self.turns, passed.count, passed.sent))

    def _resending(self) -> World | None:
        """What was sent before the cut is sent again if it may tell of a value that is now new."""
        if self._after_cut is None:
            return None
        world, _, redraws = self._after_cut
        return world if redraws and self._chance.has_drawn_since_last_renewal() else None

    def _forget_early_at_cut(self) -> None:
        """A rewind has put format 2's untaken messages in the mailbox."""
        if self.letters.early and (self._live(at_entry=True) or self._entries.is_at_cut()):
            self.letters.forget_early()

    def _live(self, *, at_entry: bool) -> World | None:
        """The world, unless this is a replay. A turn that was cut turns live where it was cut."""
        if self._after_cut and self._entries.upcoming() is None:
            world, sent, _ = self._after_cut
            if at_entry or self._entries.sent >= sent:
                self._world, self._after_cut, self._is_late = world, None, True
                self.letters.last, self._taken_before = None, self.letters.count
        return self._world


def _withdraw(pending: Pending, world: World) -> int:
    world.withdraw(pending)
    return pending.number


def _is_in_failed_join(strand: Strand) -> bool:
    """Whether it is, at any depth, a part of a ``gather`` or ``first`` that is raising an error."""
    if (join := strand.join) is None:
        return False
    is_failed = join.outcome is not None and isinstance(join.outcome[1], Exception)
    return is_failed or _is_in_failed_join(join.owner)
