"""The base class of messages, and the outcomes of a called task."""

from typing import ClassVar, Generic, TypeVar

from celery_sagas.api.errors import InvalidArgument
from celery_sagas.api.stored import Stored

_T = TypeVar("_T")


class Message(Stored):
    """A command, an event, a reply or a timeout's payload. Its fields are its content.

    It is stored under its class name. The class keywords ``name=`` and ``aliases=`` keep stored
    messages readable after a rename.
    """


class TaskSucceeded(Message, Generic[_T]):
    """What ``on_success`` of ``ctx.call`` receives. ``result`` is validated as ``T``."""

    __is_result__: ClassVar[bool] = True

    task: str
    task_id: str
    result: _T


class TaskFailed(Message):
    """What ``on_failure`` of ``ctx.call`` receives.

    ``error`` is text for people. It has the exception and its traceback if the task's worker has
    ``Sagas(app)``, with or without a database, and otherwise points to that worker's log.
    """

    task: str
    task_id: str
    error: str
    timed_out: bool = False
    # If the task raised: the name of the exception's class, and the exception's text.
    error_type: str | None = None
    message: str | None = None


def check_message(value: object) -> None:
    if isinstance(value, Message):
        return
    if isinstance(value, type) and issubclass(value, Message):
        raise InvalidArgument(
            f"The class {value.__name__} was given in place of a message. "
            f"Make one: {value.__name__}(...)."
        )
    raise InvalidArgument(
        f"{type(value).__name__} is not a message. Derive its class from celery_sagas.Message."
    )
