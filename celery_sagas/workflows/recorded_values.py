"""How a workflow's record keeps messages, results and errors."""

from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from typing import Any, Generic, NamedTuple, TypeVar, get_type_hints

from pydantic import PydanticUserError

from celery_sagas.api import codec
from celery_sagas.api.errors import InvalidArgument, Unrecoverable
from celery_sagas.api.flow import CallFailed, Wait
from celery_sagas.api.message import Message, TaskFailed, TaskSucceeded
from celery_sagas.api.stored import Stored
from celery_sagas.engine.meta import MessageMeta
from celery_sagas.engine.rows import MailRow, MessageRow
from celery_sagas.workflows import raised
from celery_sagas.workflows.sets import steadied

_T = TypeVar("_T")
# Gives the message that a stored name and a body stand for.
Read = Callable[[str, str], Message]
# A message: its type, its body and where a reply goes; then, from the mailbox, its position and id.
Letter = list[Any]


class Taken(NamedTuple):
    """A message that the code has taken. ``order`` counts those before it."""

    message: Message
    letter: Letter
    order: int

    @property
    def position(self) -> int | None:
        return position_of(self.letter)


class _Step(Stored, Generic[_T], name="Step"):
    result: _T


def letter_of(row: MessageRow | MailRow) -> Letter:
    back = MessageMeta(reply_to=row.meta.reply_to, ask=row.meta.ask).dump()
    place = [row.position, row.message_id] if isinstance(row, MailRow) else []
    return [row.type, codec.as_text(row.body), back, *place]


def position_of(letter: Letter) -> int | None:
    return letter[3] if len(letter) > 3 else None


def too_long(name: str, limit: str) -> Unrecoverable:
    return Unrecoverable(
        f"The record of {name} has reached its limit of {limit}. In a loop that never ends, call "
        "flow.restart(...) now and then, to begin again with an empty record."
    )


def no_record(name: str, key: str) -> Unrecoverable:
    return Unrecoverable(
        f"{name} {key!r} was started by a saga class, so the workflow has no record of it. Keep "
        "that class until its instances have ended, and give the workflow another name=."
    )


def outcome(wait: Wait[Any], succeeded: bool, stored: str) -> tuple[Any, Exception | None]:
    try:
        if not succeeded:
            return None, _failure(wait, codec.as_bytes(stored))
        cls: Any = TaskSucceeded.__class_getitem__(wait.given["returns"])
        return steadied(codec.load(cls, codec.as_bytes(stored)).result), None
    except (InvalidArgument, PydanticUserError) as error:
        raise Unrecoverable(
            f"What {wait.label} gave does not fit the returns= at {wait.where}. {error}"
        ) from None


class TaskTraceback(Exception):
    """The cause of a call's error, which shows where in its own worker the task raised."""


def _failure(wait: Wait[Any], stored: bytes) -> Exception:
    failed = codec.load(TaskFailed, stored)
    error: Exception = CallFailed(**dict(failed))
    if kept := codec.parse("The failure", stored).get(raised.OF_TASK):
        error = _expected(wait, kept["error"], kept["expected"])
    if "\n" in failed.error and error.__cause__ is None:
        error.__cause__ = TaskTraceback(failed.error)
    return error


def _expected(wait: Wait[Any], data: dict[str, Any], listed: dict[str, str]) -> Exception:
    """A subclass that only the task's worker has is raised as the class that was listed."""
    for named in ({}, listed):
        with suppress(raised.ClassIsGone):
            return raised.restored(data | named)
    raise Unrecoverable(
        f"What {wait.label} at {wait.where} raised needs {listed['name']}, a class that is gone."
    )


def step_success(wait: Wait[Any], result: Any, max_bytes: int) -> Any:
    try:
        cls = _result_class(wait.given["function"])
        return codec.as_text(codec.dump(cls.model_construct(result=result), max_bytes))
    except (InvalidArgument, PydanticUserError) as error:
        raise Unrecoverable(
            f"The result of the step {wait.label} at {wait.where} cannot be stored. Return an id, "
            f"plain values or a pydantic model, and annotate it. {error}"
        ) from None


def step_result(wait: Wait[Any], data: Any) -> tuple[Any, Exception | None]:
    """Return a step's recorded result or error. A first run reads it here too, as a replay does."""
    if isinstance(data, str):
        try:
            cls = _result_class(wait.given["function"])
            return steadied(codec.load(cls, codec.as_bytes(data)).result), None
        except (InvalidArgument, PydanticUserError) as error:
            raise Unrecoverable(
                f"The recorded result of the step {wait.label} at {wait.where} no longer fits its "
                f"annotation. {error}"
            ) from None
    try:
        return None, raised.restored(data)
    except raised.ClassIsGone as gone:
        raise Unrecoverable(
            f"What the step {wait.label} at {wait.where} raised needs {gone}, a class that is gone."
        ) from None


def _result_class(function: Any) -> Any:
    plain = getattr(function, "func", function)
    annotation = getattr(plain, "__annotations__", {}).get("return", Any)
    return _step_of(plain) if isinstance(annotation, str) else _Step.__class_getitem__(annotation)


@lru_cache(maxsize=1024)
def _step_of(function: Any) -> Any:
    """Only the result's annotation is evaluated: the others may be for type checking alone."""
    holder = type("Holder", (), {"__annotations__": {"return": function.__annotations__["return"]}})
    try:
        hints = get_type_hints(holder, getattr(function, "__globals__", {}))
    except NameError as error:
        raise InvalidArgument(f"Its annotation cannot be resolved: {error}.") from None
    return _Step.__class_getitem__(hints["return"])
