"""Every exception that celery-sagas raises or gives a meaning to."""

import json
from collections.abc import Iterable
from difflib import get_close_matches

from pydantic import ValidationError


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
    """The failed list has no entry with that id."""


class Unrecoverable(SagasError):
    """Raise this from a handler to put its message in the failed list with no retries."""


class UnknownType(SagasError):
    """Nothing here handles the message, though code that is being rolled out might."""


class NewerState(SagasError):
    """A saga's state was written by newer code than this process runs."""


class BrokerUnavailable(SagasError):
    """The broker did not confirm a message, for a reason that is not the message's fault."""


class ChangeRejected(SagasError):
    """A timeout was not changed.

    ``reason`` is ``SagaNotFound``, ``TimeoutNotFound`` or ``VersionMismatch``.
    """

    def __init__(self, reason: str, detail: str) -> None:
        super().__init__(reason, detail)
        self.reason = reason
        self.detail = detail

    def __str__(self) -> str:
        return f"{self.reason}: {self.detail}"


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
