"""Answering those who wait for a message's reply."""

from typing import Any

from celery_sagas.api import codec
from celery_sagas.api.message import Message
from celery_sagas.engine.draft import Draft
from celery_sagas.engine.effects import Answer
from celery_sagas.engine.meta import Ask
from celery_sagas.engine.rows import Address, AnswerRow


def is_withdrawn(draft: Draft, ask: Ask) -> bool:
    stored = draft.loaded.answers.get(ask["id"])
    return stored is not None and (stored.status == "withdrawn" or stored.token != ask["token"])


def is_answered(draft: Draft, ask: Ask) -> bool:
    row = draft.answers.get(ask["id"]) or draft.loaded.answers.get(ask["id"])
    return row is not None and row.status in ("replied", "rejected")


def reply(draft: Draft, ask: Ask, message: Message, saga: Address | None) -> bool:
    """Returns whether the message was the answer, and so is not to be sent."""
    classes = type(message).__mro__
    if is_answered(draft, ask) or not any(
        ask["reply"] in getattr(cls, "__stored_names__", ()) for cls in classes
    ):
        return False
    body = codec.dump(message, draft.setup.settings.max_bytes)
    answer(draft, ask, "replied", message.__stored_names__[0], body, saga)
    return True


def conclude(draft: Draft, ask: Ask, what: str) -> None:
    """Nothing more will handle the message."""
    if is_answered(draft, ask):
        return
    if ask["reply"] is None:
        answer(draft, ask, "replied")
    else:
        fail(draft, ask, f"{what} without a reply of the class {ask['reply']}.")


def reject(draft: Draft, ask: Ask, cls: type[Exception], reason: str, saga: Address | None) -> None:
    text = reason.encode("utf-8", "backslashreplace")
    answer(draft, ask, "rejected", cls.__qualname__[:255], text, saga)


def fail(draft: Draft, ask: Ask | None, why: str, saga: Address | None = None) -> None:
    if ask:
        answer(draft, ask, "failed", None, why.encode("utf-8", "backslashreplace"), saga)


def answer(
    draft: Draft,
    ask: Ask,
    status: Any,
    name: str | None = None,
    body: bytes | None = None,
    saga: Address | None = None,
) -> None:
    """Give the asker its answer. ``saga`` is the one whose data that may hold."""
    draft.add(
        Answer(AnswerRow(ask["id"], ask["token"], status, draft.now, name, body, *saga or ()))
    )
