"""Reading the lines of a workflow's record. Each is a turn, as ``workflows.machine`` explains."""

from collections.abc import Callable
from typing import Any, NamedTuple

from celery_sagas.api import codec
from celery_sagas.api.workflow import WorkflowState, record_in
from celery_sagas.engine.draft import Draft
from celery_sagas.engine.rows import Address, PageRow

Turn = dict[str, Any]
# Gives the pages that hold a saga's turns from that one on.
Pages = Callable[[str, int], list[PageRow]]
AWAITS = ("call", "sleep", "receive", "step")
# "changed": flow.changed said yes. "abandoned": a call's success was to be undone. "taken": a
# message left the mailbox. "retried": the turn was cut here, and the rest ran at a later time.
# "unwanted": a call was left with no outcome, and is undone if it succeeds.
NOTES = ("changed", "abandoned", "taken", "retried", "unwanted")


class Cut(NamedTuple):
    """A place in the record, from which a workflow can go on again."""

    turn: int
    # How many of that turn's entries come before it, or None if it is before the turn's input.
    entries: int | None = None
    # How many messages and tasks were sent since the last of those entries.
    sent: int = 0


def lines_of(pages: Pages, saga_id: str, state: WorkflowState, first: int = 0) -> list[str]:
    """Return the record's lines from that one on."""
    tail = state.flow_tail.split("\n")[:-1]
    start, lines = state.flow_turns - len(tail), tail
    if first < start:
        found = pages(saga_id, first)
        older = codec.as_text(b"".join(page.body for page in found))
        start, lines = found[0].first, older.split("\n")[:-1] + tail
    return lines[max(first - start, 0) : state.flow_turns - start]


def turn_in(line: str) -> Turn:
    turn: Turn = parsed(line)
    return turn


def parsed(text: str) -> Any:
    return codec.parse("The workflow's record", codec.as_bytes(text))


def turns_of(draft: Draft, address: Address) -> list[Turn]:
    """Return the turns of a locked saga. One that is no workflow has none."""
    saga = draft.sagas[address]
    state = record_in(saga.state)
    return list(map(turn_in, lines_of(draft.pages, saga.id, state))) if state else []
