"""The base class of messages, and the outcomes of a called task."""

from typing import ClassVar, Generic, TypeVar

from celery_sagas.api.errors import InvalidArgument
from celery_sagas.api.stored import Stored

_T = TypeVar("_T")


class Message(Stored):
    """Base class for the data that sagas receive: a command, an event, a reply or a timeout.

    Declare its fields as on a Pydantic model. A message is stored under its class name. The class
    keywords ``name=`` and ``aliases=`` keep stored messages readable after a rename.
    """


class TaskSucceeded(Message, Generic[_T]):
    """Tells the ``on_success`` method of ``ctx.call`` that the task succeeded.

    Annotate it as ``TaskSucceeded[T]``, and ``result`` is validated as ``T``.
    """

    __is_result__: ClassVar[bool] = True

    task: str
    task_id: str
    result: _T


class TaskFailed(Message):
    """Tells the ``on_failure`` method of ``ctx.call`` that the task failed or timed out.

    ``error`` is text for people. It has the exception and its traceback if the task's worker has
    ``Sagas(app)``, with or without a database. Otherwise it points to that worker's log.
    """

    task: str
    task_id: str
    error: str
    timed_out: bool = False
    # The name of the exception's class, if the task raised one.
    error_type: str | None = None
    # The exception's text, if the task raised one.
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
