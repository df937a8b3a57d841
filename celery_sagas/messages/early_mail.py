"""Finding the untaken messages that format 2 kept inside a workflow's record.

A replay moves them to the mailbox. This finds them without the code, for a workflow that is ended
before it has had one.
"""

from collections.abc import Iterable
from typing import Any

from celery_sagas.api import codec
from celery_sagas.api.ids import new_id
from celery_sagas.api.registry import Registry
from celery_sagas.api.workflow import record_in
from celery_sagas.engine.draft import Draft
from celery_sagas.engine.meta import MessageMeta
from celery_sagas.engine.rows import Address, MailRow
from celery_sagas.messages.mailbox import Mailbox


def move_to_mailbox(draft: Draft, address: Address) -> None:
    saga = draft.sagas[address]
    state = record_in(saga.state)
    # Once it has used its mailbox, they have been moved.
    if state is None or state.flow_messages or saga.meta.mail:
        return
    pages = draft.reader.pages(saga.id, 0) if saga.meta.has_pages else []
    record = b"".join([*(e.body for e in pages), state.flow_tail.encode("utf-8", "surrogatepass")])
    turns = (codec.parse("The workflow's record", line) for line in record.split(b"\n")[:-1])
    mailbox = Mailbox(draft, address)
    for position, (name, text, back) in enumerate(_untaken(draft.setup.registry, turns), 1):
        body = text.encode("utf-8", "surrogatepass")
        meta = MessageMeta.load(back)
        mailbox.put(MailRow(*address, position, new_id(), name, body, {}, meta, draft.now))


def _untaken(registry: Registry, turns: Iterable[dict[str, Any]]) -> list[list[Any]]:
    """Pair the record's messages with its ``receive`` entries, oldest first, as format 2 did."""

    def fits(name: str, wanted: str) -> bool:
        classes = getattr(registry.message_class(name), "__mro__", ())
        return name == wanted or any(wanted in getattr(e, "__stored_names__", ()) for e in classes)

    letters: list[list[Any]] = []
    # The types that are waited for, and by its timeout's id, the type of each wait.
    waits: list[str] = []
    timed: dict[str, str] = {}
    for turn in turns:
        match turn["in"]:
            case ["start", _, early]:
                letters = early
            case ["message", letter]:
                if wanted := next((each for each in waits if fits(letter[0], each)), None):
                    waits.remove(wanted)
                else:
                    letters.append(letter)
            case ["rejected", place]:
                del letters[place : place + 1]
            case ["due", id] if timed.get(id) in waits:
                waits.remove(timed[id])
        for kind, label, data, *_ in turn["did"]:
            if kind == "withdrawn" and label in waits:
                waits.remove(label)
            elif kind == "receive":
                if taken := next((each for each in letters if fits(each[0], label)), None):
                    letters.remove(taken)
                else:
                    waits.append(label)
                    timed[str(data)] = label
    return letters
