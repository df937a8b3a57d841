"""Taking a workflow back to a place in its record, so that it goes on from there again.

Retrying a failed workflow goes back to its error, and an operator's rewind to an await.
"""

from collections.abc import Iterator
from typing import Any

from celery_sagas.api import codec
from celery_sagas.api.errors import Unrecoverable
from celery_sagas.api.ids import new_id
from celery_sagas.calls.calling import SagaCalls
from celery_sagas.engine import reports
from celery_sagas.engine.meta import MessageMeta
from celery_sagas.engine.rows import CallRow, MailRow, but
from celery_sagas.messages.mailbox import stored_rows
from celery_sagas.steps.reading import Reading
from celery_sagas.steps.record import AWAITS, Cut, Turn, turn_in
from celery_sagas.workflows import chance, entries
from celery_sagas.workflows.chance import Point
from celery_sagas.workflows.machine import Machine
from celery_sagas.workflows.recorded_values import Letter, position_of
from celery_sagas.workflows.strands import Pending
from celery_sagas.workflows.surroundings import Surroundings


class Split:
    """A record, divided at a cut. It raises ``Unrecoverable`` if the first part cannot stand."""

    def __init__(self, turns: list[Turn], cut: Cut) -> None:
        earlier, self.later = turns[: cut.turn], turns[cut.turn :]
        # The turn that is cut in two, with the entries that it keeps.
        self.partial: Turn | None = None
        if cut.entries is not None:
            whole = self.later[0]
            self.partial = whole | {"did": entries.before(whole["did"], cut.entries)}
            self.later[0] = {"in": ["cut"], "did": whole["did"][len(self.partial["did"]) :]}
        self.before = [*earlier, self.partial] if self.partial else earlier
        # The number of the last await that had begun at the cut.
        begun = (turn for turn in self.before if turn["in"][0] != "again")
        self.last_await = sum(entry[0] in AWAITS for turn in begun for entry in turn["did"])
        self.undone = self.noted("abandoned")
        self.void = [place for place, turn in enumerate(earlier) if self._is_void(turn)]
        self.kept = [turn for place, turn in enumerate(earlier) if place not in self.void]
        if self.partial and self._is_void(self.partial):
            self.partial = None

    def noted(self, kind: str) -> set[int]:
        """Return what the notes of that kind say after the cut."""
        return {entry[2] for turn in self.later for entry in turn["did"] if entry[0] == kind}

    def _is_void(self, turn: Turn) -> bool:
        """Whether it gave a ``gather`` a success that has been undone since."""
        is_void = turn["in"][0] == "outcome" and turn["in"][1] in self.undone
        if is_void and turn["did"]:
            raise Unrecoverable(
                f"It cannot go back: await {turn['in'][1]} has been undone, and later awaits rest "
                "on its result. Rewind to that await, or abort the workflow and start it again."
            )
        return bool(is_void)


def awaited_calls(calls: list[CallRow], run: int) -> list[tuple[int, CallRow]]:
    """Return the calls of that run which its code waits for or relies on, with their numbers."""
    wanted = (e for e in calls if e.status in ("running", "succeeded") and not e.meta.is_disowned)
    return [(e.meta.wait[1], e) for e in wanted if e.meta.wait and e.meta.wait[0] == run]


class Rewind:
    """Forgets all that follows the cut, as soon as it is made.

    ``failed`` is an await that is to run again. Without ``undo``, the undos of the forgotten calls
    are dropped. With ``may_undo``, a forgotten call that has an undo has been cancelled already.
    """

    def __init__(
        self, world: Surroundings, cut: Cut, failed: int | None, *, undo: bool, may_undo: bool
    ) -> None:
        self._world, self._failed, self.sent = world, failed, cut.sent
        turns = list(map(turn_in, world.record.lines(0)))
        self._split = split = Split(turns, cut)
        self._reading = Reading(world.draft.setup.registry, turns)
        self.partial, self._delayed = split.partial, world.state.flow_delayed
        # By number, the ids of the calls and timeouts that began before the cut and go on.
        self._under_way: dict[int, str] = {}
        world.state.flow_rewinds += 1
        world.record.replace(split.kept)
        self._offer_messages_again()
        self._offer_early_messages_again()
        self._forget_timeouts()
        # Whether a forgotten call has been undone, or will be if it succeeds.
        self._undoes = any(n > split.last_await for n in split.undone | split.noted("unwanted"))
        children = self._reading.children_with_keys(split.last_await + 1)
        if not undo:
            children -= self._reading.unfinished.keys()
        self._undoes |= may_undo or bool(children)
        self._forget_calls(world.saga.calls, undo=undo)
        # Whether the values that were drawn just before the cut are new as well.
        self.redraws = self._undoes and world.attempt.row.type == reports.REWIND
        self._renew_chance(cut)
        world.forgotten.note()
        self._results = dict(self._later_results())
        world.owed = set(self._results)

    def inputs(self, machine: Machine) -> list[list[Any]]:
        """For each await that was pending at the cut: its result again, or else a new start."""
        world, again = self._world, []
        waiting = {e.number: e for e in machine.pending if e.number <= self._split.last_await}
        for number, pending in waiting.items():
            if number in self._results:
                continue
            if id := self._under_way.get(number):
                if id == pending.id:
                    continue
                world.under_way[number] = id
            elif number in self._delayed:
                world.reused_ids[number] = self._delayed[number]
            else:
                self._reuse_id(pending)
            again.append(["again", number])
        # An await that was begun again after the cut had another id there.
        results = (
            given if given[0] == "outcome" else [*given[:-1], waiting[number].id]
            for number, given in self._results.items()
            if number in waiting
        )
        return [*again, *results]

    def _later_results(self) -> Iterator[tuple[int, list[Any]]]:
        """Yield the inputs after the cut that ended awaits from before it."""
        split = self._split
        numbers = {id: number for number, ids in self._reading.ids.items() for id in ids}
        for turn in split.later:
            given = turn["in"]
            number = given[1] if given[0] == "outcome" else numbers.get(str(given[-1]), 0)
            is_earlier = 0 < number <= split.last_await
            if is_earlier and number != self._failed and number not in split.undone:
                self._world.ran[number] = turn.get("ran", {})
                yield number, given

    def _renew_chance(self, cut: Cut) -> None:
        """After an undo, later values are new. An await that is retried keeps its own."""
        split, state = self._split, self._world.state
        within = (cut.entries or 0, cut.sent) if split.partial else ()
        point = Point(split.last_await, len(split.kept), *within)
        renewals = chance.after_cut(state.flow_renewals, point, split.void)
        if self._undoes:
            step = self._reading.steps[split.last_await : split.last_await + 1]
            if self.redraws:
                point = point._replace(sent=0)
            elif split.partial and step and (step[0].kind, step[0].status) == ("step", "failed"):
                point = Point(point.awaits + 1, point.turn, point.entries + 1)
            renewals = [*(e for e in renewals if e[:4] < point), (*point, state.flow_rewinds)]
        state.flow_renewals = renewals

    def _forget_timeouts(self) -> None:
        timeouts = self._world.saga.timeouts
        pending = {each.id for each in timeouts.find(None)}
        for number, ids in self._reading.ids.items():
            for id in pending.intersection(ids):
                if number > self._split.last_await:
                    timeouts.cancel(id, None)
                else:
                    self._under_way[number] = id

    def _forget_calls(self, calls: SagaCalls, *, undo: bool) -> None:
        world, running = self._world, []
        stored = calls.having("running", "succeeded")[::-1]
        for number, call in awaited_calls(stored, world.state.flow_run):
            if number <= self._split.last_await:
                if call.status == "running":
                    self._under_way[number] = self._reading.ids[number][-1]
                continue
            self._undoes |= undo and call.undo is not None
            if call.status == "running":
                running.append(call if undo else but(call, undo=None))
            elif undo:
                world.abandon(call.id)
            else:
                calls.delete(call)
        world.undo_abandoned()
        for call in running:
            world.saga.calls.disown(call)

    def _reuse_id(self, pending: Pending) -> None:
        """A task that may have succeeded, and that nothing will undo, keeps its id."""
        world = self._world
        if pending.wait.kind != "call" or pending.id is None:
            return
        is_failed, call = pending.number == self._failed, world.call(pending.id)
        if is_failed and not world.attempt.row.meta.may_have_succeeded:
            return
        if pending.wait.given["options"].undo is None or (is_failed and self._stands(call)):
            world.reused_ids[pending.number] = pending.id
            if is_failed and call:
                world.saga.calls.drop_parked_undo(call)
                world.saga.calls.delete(call)

    def _stands(self, call: CallRow | None) -> bool:
        """Whether no undo of it has begun. After one, a task would take its old id for a repeat."""
        if call is None or call.status.startswith("undo"):
            return False
        twin = self._world.call(call.meta.undone_by) if call.meta.undone_by else None
        is_parked = twin is not None and twin.meta.parked_as == twin.attempt
        return is_parked or not call.meta.undone_by

    def _offer_messages_again(self) -> None:
        """Put back in the mailbox the messages that left it after the cut."""
        letters = {position_of(each): each for each in self._reading.letters.values()}
        for position in sorted(self._split.noted("taken")):
            self._world.mailbox.put(self._as_mail(letters[position], position))

    def _offer_early_messages_again(self) -> None:
        """Put format 2's messages, which have no positions, ahead of the rest of the mailbox."""
        world, reading = self._world, self._reading
        taken = {n: each for n, each in reading.letters.items() if position_of(each) is None}
        if not (taken or reading.early):
            return
        kept = Reading(world.draft.setup.registry, self._split.before).letters
        early = [*(each for n, each in taken.items() if n not in kept), *reading.early]
        if not early:
            return
        changed = filter(None, world.draft.mail[world.address].values())
        stored = stored_rows(world.draft, world.address, None, 0)
        later = sorted((*changed, *stored), key=lambda row: row.position)
        last = max(world.state.flow_messages, world.mailbox.last_position)
        for row in later:
            world.mailbox.remove(row.position, row.type)
        for position, row in enumerate([*map(self._as_mail, early), *later], last + 1):
            world.mailbox.put(but(row, position=position))
            world.state.flow_messages = position

    def _as_mail(self, letter: Letter, position: int = 0) -> MailRow:
        name, body, back, *place = letter
        id, meta = place[1] if place else new_id(), MessageMeta.load(back)
        box, now = self._world.address, self._world.now
        return MailRow(*box, position, id, name, codec.as_bytes(body), {}, meta, now)
