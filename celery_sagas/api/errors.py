"""Every exception that celery-sagas raises or gives a meaning to."""

import json
from collections.abc import Iterable, Iterator
from difflib import get_close_matches
from typing import TypeVar

from pydantic import ValidationError

_E = TypeVar("_E")


class SagasError(Exception):
    """Base class of this package's errors."""


class ConfigurationError(SagasError, ValueError):
    """Raised if a setting is unknown, is missing or has a bad value."""


class DeclarationError(SagasError, TypeError):
    """Raised if a saga, a message or a handler is declared in a way that cannot work."""


class InvalidArgument(SagasError, ValueError):
    """Raised if a method refuses what it was given. Nothing was stored."""


class SchemaError(SagasError):
    """Raised if the database's tables are missing, or belong to another version of this package."""


class NotFound(SagasError, LookupError):
    """Raised if there is no such failed message, call, scheduled task, saga or start."""


class Unrecoverable(SagasError):
    """Sends a message to the failed list with no retries. Raise it in the message's handler."""


class Rejected(SagasError):
    """Refuses a message. Raise it in the message's handler, and ``ask`` raises it for the sender.

    All that the handler did is rolled back. The message is not retried, and does not go to the
    failed list.
    """

    @property
    def reason(self) -> str:
        return str(self)

    @staticmethod
    def restored(cls: type["Rejected"], reason: str) -> "Rejected":
        """Rebuild the error from its reason, without calling a subclass's own ``__init__``."""
        error = cls.__new__(cls)
        error.args = (reason,)
        return error


class AskFailed(SagasError):
    """Raised by ``ask`` if the message failed, or was handled with no such reply."""


class AskTimeout(SagasError, TimeoutError):
    """Raised by ``ask`` if no answer came in time.

    If its ``withdrawn`` attribute is true, the message is certain never to be handled.
    """

    def __init__(self, text: str, withdrawn: bool = False, message_id: str = "") -> None:
        super().__init__(text)
        self.withdrawn = withdrawn
        self.message_id = message_id


class WorkflowFailed(SagasError):
    """Raised by ``Handle.get`` if the run has failed, or was aborted, terminated or erased.

    ``status`` is the run's status, and ``cause`` is the error or the reason, in one line.
    """

    def __init__(self, workflow: str, key: str, status: str, cause: str | None = None) -> None:
        super().__init__(workflow, key, status, cause)
        self.workflow, self.key, self.status, self.cause = workflow, key, status, cause

    def __str__(self) -> str:
        how = self.status if self.status in ("failed", "completed") else f"was {self.status}"
        return f"{self.workflow} {self.key!r} {how}" + (f": {self.cause}" if self.cause else ".")


class NotIndexed(SagasError):
    """Raised if a lookup is used that was added while its saga had live instances.

    Run ``celery -A proj sagas reindex SAGA`` to add those instances to the lookup.
    """


class UnknownType(SagasError):
    """Nothing here handles the message, though code that is being rolled out might."""


class RecordMismatch(UnknownType):
    """This code cannot replay a workflow's record, though code that is being rolled out might."""


class NewerState(SagasError):
    """A saga's state was written by newer code than this process runs."""


class BrokerUnavailable(SagasError):
    """Raised if the broker did not confirm a message, through no fault of the message."""


class ChangeRejected(SagasError):
    """Raised if a change to a timeout, a saga, a failed message or a scheduled task was refused.

    ``reason`` is ``SagaNotFound``, ``TimeoutNotFound``, ``VersionMismatch``, ``SagaNotLive``,
    ``SagaEnded``, ``SchedulePaused`` or ``ScheduleNotPaused``.
    """

    def __init__(self, reason: str, detail: str) -> None:
        super().__init__(reason, detail)
        self.reason = reason
        self.detail = detail

    def __str__(self) -> str:
        return f"{self.reason}: {self.detail}"


def subclasses(cls: type[_E]) -> Iterator[type[_E]]:
    """The class and every class derived from it that has been imported."""
    yield cls
    for child in type.__subclasses__(cls):
        yield from subclasses(child)


def suggestion(word: str, choices: Iterable[str], cutoff: float = 0.6) -> str:
    """A sentence that offers the nearest spelling, or nothing."""
    nearest = get_close_matches(word, list(choices), n=1, cutoff=cutoff)
    return f' Did you mean "{nearest[0]}"?' if nearest else ""


def problems(error: ValidationError) -> str:
    """What is wrong with each field. Values are left out, since errors are logged."""
    if error.error_count() <= 1000:
        found = error.errors(include_url=False, include_input=False)[:10]
    else:
        # A dict for each item of a long, wrong list would take hundreds of megabytes.
        text = error.json(include_url=False, include_input=False, include_context=False)
        found = [json.JSONDecoder().raw_decode(text, 1)[0]]
    return "; ".join(
        f"{'.'.join(map(str, each['loc'])):.200}: {each['msg']}" if each["loc"] else each["msg"]
        for each in found
    )
