"""What a query string, form or JSON body may hold. Pages and the API read the same models."""

from collections.abc import Callable, Collection, Mapping
from datetime import datetime
from typing import Any, TypeVar

from flask import g, request
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from celery_sagas.admin.console.web.display import fingerprint
from celery_sagas.api.errors import InvalidArgument
from celery_sagas.operations.filters import TEXT, Filter
from celery_sagas.operations.paging import LARGEST_PAGE
from celery_sagas.operations.payloads import as_typed
from celery_sagas.operations.times import Shift, parse_shift, parse_time

_TIME = "A time such as 2031-03-04T10:00Z, or a distance from now such as +2h."
# These say how a list is shown, and not what is in it.
_OF_ANY_LIST = ("limit", "after", "span", "zone", "done")


class Input(BaseModel):
    # A misspelt filter must not widen a bulk change to everything.
    model_config = ConfigDict(extra="forbid")


class Paging(Input):
    limit: int = Field(50, ge=1, le=LARGEST_PAGE)
    after: str | None = Field(None, description="The `next` of the previous page.")


class Reasoned(Input):
    reason: str | None = Field(None, max_length=255, description="Why, for the history.")


class Change(Reasoned):
    expected_version: int | None = Field(
        None, ge=0, lt=2**31, description="The version you saw. Any other gives 409."
    )


class Move(Input):
    at: str | None = Field(None, description=_TIME)
    by: str | None = Field(None, description="A distance from the due time: 3d, -90m.")

    def shift(self) -> Shift | None:
        if self.at and self.by:
            raise InvalidArgument("Give a new due time or a distance to move by, not both.")
        return parse_shift(self.by, g.zone) if self.by else None

    def times(self) -> dict[str, Any]:
        shift = self.shift()
        return {"at": typed_time(self.at), "by": shift and shift.length}


class SignedMove(Change, Move):
    pass


class Reschedule(Change, Move):
    payload: str | dict[str, Any] | None = Field(
        None, description="A JSON object, or its text. Left out, the payload stays."
    )

    def arguments(self) -> dict[str, Any]:
        if not (self.at or self.by) and self.payload is None:
            raise InvalidArgument(
                "Give a new due time, a distance to move by, or a changed payload."
            )
        change = self.model_dump(include=set(Change.model_fields))
        return {**self.times(), **change, "message": json_text(self.payload)}


Model = TypeVar("Model", bound=BaseModel)
_F = TypeVar("_F", bound=Filter)


def read(model: type[Model], data: object) -> Model:
    try:
        return model.model_validate(data)
    except ValidationError as error:
        raise InvalidArgument(" ".join(_complaint(item) for item in error.errors()[:5])) from None


def read_form(model: type[Model], fields: Mapping[str, str]) -> Model:
    """Browsers send blank fields and buttons too, and a form may be read into several models."""
    typed = {name: fields.get(name, "").strip() for name in model.model_fields}
    return read(model, {name: value for name, value in typed.items() if value})


def refuse_unknown(
    known: Collection[str], *, besides: Collection[str] = _OF_ANY_LIST, even_blank: bool = False
) -> None:
    """A filter that is misspelt, or that this list lacks, must not seem to have been applied."""
    for name, text in request.args.items():
        if (text or even_blank) and name not in known and name not in besides:
            raise InvalidArgument(
                f"{name:.100}: no such parameter. Use: {', '.join(known) or 'none'}."
            )


def read_query(model: type[Model]) -> Model:
    """Read a list's filter from its address, which may hold no other."""
    refuse_unknown(model.model_fields)
    return read_form(model, request.args)


def edited(name: str, stored: Callable[[], bytes]) -> str | None:
    """The text of a form's JSON box, unless it is still what the page put there."""
    if (text := request.form.get(name)) is None:
        return None
    shown = request.form.get("shown") or fingerprint(stored())
    return None if fingerprint(text) == shown else text


def typed_time(text: str | None) -> datetime | None:
    now = g.get("typed_at", g.now)
    if not text:
        return None
    return parse_time(text, zone=g.zone, now=now, zone_advice="write +2h", calendar=True)


def selection(model: type[_F], given: BaseModel) -> _F:
    """Make a filter of its fields in a request, whose times are as they were typed."""
    for name, info in model.model_fields.items():
        if TEXT in info.metadata and not isinstance(getattr(given, name), str | None):
            raise InvalidArgument(f"{name}: Input should be a valid string.")
    return model.typed(vars(given), typed_time)


def json_text(value: str | dict[str, Any] | None) -> str | None:
    return as_typed(value) if isinstance(value, dict) else value


def _complaint(item: Mapping[str, Any]) -> str:
    name = ".".join(map(str, item["loc"])) or "The body"
    return f"{name}: {'no such field' if item['type'] == 'extra_forbidden' else item['msg']}."
