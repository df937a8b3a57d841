"""A workflow's arguments on their way through a Celery signature, and back."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from kombu.utils import json
from pydantic_core import to_jsonable_python

from celery_sagas.api import codec
from celery_sagas.api.errors import InvalidArgument, subclasses
from celery_sagas.api.message import Message

# In a message's fields, this holds the stored name of its class.
_CLASS = "celery_sagas.type"


def sendable(value: Any, starts: tuple[type[Message], ...]) -> Any:
    """Return an argument that Celery's JSON lacks, such as a model, as data that it has."""
    if isinstance(value, starts):
        name = value.__stored_names__[0]
        return {**codec.parse(name, codec.write(value)), _CLASS: name}
    with suppress(TypeError, ValueError):
        json.dumps(value)
        return value
    with suppress(TypeError, ValueError):
        return to_jsonable_python(value, by_alias=True)
    return value


def message_in(
    args: Sequence[Any], kwargs: Mapping[str, Any], starts: tuple[type[Message], ...]
) -> Message | None:
    """Return the start that a lone dict of fields stands for, or None if there is no such dict."""
    given = [*args, *kwargs.values()]
    if len(given) != 1 or not isinstance(given[0], dict):
        return None
    fields = dict(given[0])
    if name := fields.pop(_CLASS, None):
        family = (each for cls in starts for each in subclasses(cls))
        starts = tuple(each for each in family if name in each.__stored_names__)
    refusals = []
    for cls in starts:
        try:
            return codec.load(cls, codec.plain_json(to_jsonable_python(fields, fallback=repr)))
        except InvalidArgument as error:
            refusals.append(error)
    if refusals:
        raise refusals[0]
    return None
