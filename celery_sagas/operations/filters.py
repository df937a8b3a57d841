"""What the filters share. The command line's options and the API's parameters are their fields."""

from collections.abc import Callable, Mapping
from datetime import datetime, tzinfo
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, ConfigDict, SkipValidation, WithJsonSchema

from celery_sagas.api import times
from celery_sagas.operations.times import with_zone

_F = TypeVar("_F", bound="Filter")

# Marks a field that takes a value from Python, and text from people. The search checks either.
TEXT = WithJsonSchema({"anyOf": [{"type": "string"}, {"type": "null"}]})
# A moment in a filter. In Python, give an aware datetime.
Time = Annotated[datetime | str | None, SkipValidation, TEXT]


class Filter(BaseModel):
    """Says which things are meant. A field that is left out matches everything."""

    # A misspelt filter must not widen a bulk change to everything.
    model_config = ConfigDict(extra="forbid", use_attribute_docstrings=True, defer_build=True)

    @classmethod
    def typed(
        cls: type[_F], values: Mapping[str, Any], read_time: Callable[[str], datetime | None]
    ) -> _F:
        """Make a filter of its own fields among what a person typed."""
        given = {
            name: values[name] for name in cls.model_fields if values.get(name) not in (None, ())
        }
        for name, text in given.items():
            if is_time(cls, name) and isinstance(text, str):
                given[name] = read_time(text)
        return cls(**given)


class OfSagas(Filter):
    saga: Annotated[object, TEXT] = None
    """Only those of this saga type."""
    key: Annotated[object, TEXT] = None
    """Only those of sagas with this key, which is given whole."""


def is_time(cls: type[Filter], name: str) -> bool:
    return cls.model_fields[name].annotation == datetime | str | None


def with_zones(typed: Mapping[str, Any], zone: tzinfo) -> dict[str, Any]:
    """Return what a person typed for a filter, with the zone in each time that needs it."""
    ends = ("_after", "_before")
    return {n: with_zone(text, zone) if n.endswith(ends) else text for n, text in typed.items()}


def bound(moment: Any, what: str) -> datetime | None:
    """Check one end of a filter's span of time."""
    return None if moment is None else times.instant(moment, what)
