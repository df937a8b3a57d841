"""Taking a workflow back to a place in its record, so that it goes on from there again."""

from collections.abc import Iterator
from typing import Any

from celery_sagas.api.errors import Unrecoverable
from celery_sagas.engine.meta import MessageMeta
from celery_sagas.engine.rows import CallRow, MailRow
from celery_sagas.workflows import entries, recorded_values
from celery_sagas.workflows.entries import Cut, Entry
from celery_sagas.workflows.machine import Machine, Turn
from celery_sagas.workflows.records import turn_in
from celery_sagas.workflows.strands import Pending
from celery_sagas.workflows.surroundings import Surroundings


class Rewind:
    """Making one forgets all that follows the cut. ``failed`` is an await that is to run again."""

    def __init__(self, world: Surroundings, cut: Cut, failed: int | None) -> None:
        self._world, self._failed, self.sent = world, failed, cut.sent
        turns = list(map(turn_in, world.record.lines(0)))
        earlier, self._later = turns[: cut.turn], turns[cut.turn :]
        # The turn that is cut in two, with the entries that it keeps.
        self.partial: Turn | None = None
        if cut.entries is not None:
            whole = self._later[0]
            self.partial = whole | {"did": entries.before(whole["did"], cut.entries)}
            self._later[0] = {"in": ["cut"], "did": whole["did"][len(self.partial["did"]) :]}
        # The number of the last await that had begun at the cut.
        begun = (e for e in (*earlier, self.partial) if e and e["in"][0] != "again")
        self._last_await = sum(
            entry[0] in recorded_values.AWAITS for e in begun for entry in e["did"]
        )
        forgotten = [entry for turn in self._later for entry in turn["did"]]
        self._undone = {entry[2] for entry in forgotten if entry[0] == "abandoned"}
        world.state.flow_rewinds += 1
        world.record.replace([turn for turn in earlier if not self._is_void(turn)])
        self._offer_messages_again(forgotten)
        for turn in self._later:
            is_of_earlier_await = turn["in"][0] == "again" and turn["in"][1] <= self._last_await
            for entry in () if is_of_earlier_await else turn["did"]:
                if entry[0] == "call" and entry[2]:
                    world.abandon(entry[2])
        world.undo_abandoned()
        world.forgotten.note()

    def inputs(self, machine: Machine) -> list[list[Any]]:
        """For each await that was pending at the cut: its result again, or else a new start."""
        waiting = {each.number: each for each in machine.pending if each.number <= self._last_await}
        numbers = {each.id: number for number, each in waiting.items()}
        results = {}
        for given in (turn["in"] for turn in self._later):
            number = given[1] if given[0] == "outcome" else numbers.get(str(given[-1]))
            if number in waiting and number != self._failed and number not in self._undone:
                results[number] = given
        again = [each for number, each in waiting.items() if number not in results]
        for pending in again:
            self._reuse_id(pending)
        return [*(["again", each.number] for each in again), *results.values()]

    def _is_void(self, turn: Turn) -> bool:
        """Whether it gave a ``gather`` a success that has been undone since."""
        is_void = turn["in"][0] == "outcome" and turn["in"][1] in self._undone
        if is_void and turn["did"]:
            raise Unrecoverable(
                f"It cannot go back: await {turn['in'][1]} has been undone, and later awaits rest "
                "on its result. Abort the workflow, and start it again."
            )
        return bool(is_void)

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

    def _offer_messages_again(self, forgotten: list[Entry]) -> None:
        world = self._world
        for name, body, back, position, message_id in self._letters(forgotten):
            place = world.saga.saga_type, world.saga.key, position
            meta = MessageMeta.load(back)
            row = MailRow(*place, message_id, name, recorded_values.body(body), {}, meta, world.now)
            world.mailbox.put(row)

    def _letters(self, forgotten: list[Entry]) -> Iterator[recorded_values.Letter]:
        given = (turn["in"][1] for turn in self._later if turn["in"][0] == "message")
        early = (entry[2] for entry in forgotten if entry[0] == "receive")
        letters = (each for each in (*given, *early) if isinstance(each, list))
        yield from {
            recorded_values.position_of(e): e for e in letters if recorded_values.position_of(e)
        }.values()
