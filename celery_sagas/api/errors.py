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
    """A setting is unknown, missing or has a bad value."""


class DeclarationError(SagasError, TypeError):
    """A saga, message or handler is declared in a way that cannot work."""


class InvalidArgument(SagasError, ValueError):
    """A call was refused, and nothing was stored."""


class SchemaError(SagasError):
    """The database lacks this version's tables."""


class NotFound(SagasError, LookupError):
    """There is no such failed message, call, scheduled task, saga or start."""


class Unrecoverable(SagasError):
    """Raise this from a handler to put its message in the failed list with no retries."""


class Rejected(SagasError):
    """Raise this from a message's handler to refuse the message. Whoever asked is told why.

    All that the handler did is rolled back. It is not retried, and is no failure.
    """

    @property
    def reason(self) -> str:
        return str(self)

    @staticmethod
    def restored(cls: type["Rejected"], reason: str) -> "Rejected":
        """Without ``__init__``, which a subclass may have given other parameters."""
        error = cls.__new__(cls)
        error.args = (reason,)
        return error


class AskFailed(SagasError):
    """The asked message is in the failed list, or was handled with no such reply."""


class AskTimeout(SagasError, TimeoutError):
    """No answer came in time. If ``withdrawn``, the message is certain never to be handled."""

    def __init__(self, text: str, withdrawn: bool = False, message_id: str = "") -> None:
        super().__init__(text)
        self.withdrawn = withdrawn
        self.message_id = message_id


class WorkflowFailed(SagasError):
    """A handle's run has no result: it has failed, or was aborted, terminated or erased.

    ``status`` is the handle's, and ``cause`` is the error or the reason, in one line.
    """

    def __init__(self, workflow: str, key: str, status: str, cause: str | None = None) -> None:
        super().__init__(workflow, key, status, cause)
        self.workflow, self.key, self.status, self.cause = workflow, key, status, cause

    def __str__(self) -> str:
        how = self.status if self.status in ("failed", "completed") else f"was {self.status}"
        return f"{self.workflow} {self.key!r} {how}" + (f": {self.cause}" if self.cause else ".")


class NotIndexed(SagasError):
    """A lookup was added to a saga type that has live instances, and `reindex` has not run."""


class UnknownType(SagasError):
    """Nothing here handles the message, though code that is being rolled out might."""


class RecordMismatch(UnknownType):
    """This code cannot replay a workflow's record, though code that is being rolled out might."""


class NewerState(SagasError):
    """A saga's state was written by newer code than this process runs."""


class BrokerUnavailable(SagasError):
    """The broker did not confirm a message, for a reason that is not the message's fault."""


class ChangeRejected(SagasError):
    """A timeout or a saga was not changed.

    ``reason`` is ``SagaNotFound``, ``TimeoutNotFound``, ``VersionMismatch`` or ``SagaNotLive``.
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
