"""JSON numbers that a float would change, kept as written until their field's type is known."""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import is_dataclass
from decimal import Decimal, InvalidOperation
from types import UnionType
from typing import Annotated, Any, Union, get_args, get_origin, get_type_hints

from pydantic import BaseModel

from celery_sagas.api.errors import InvalidArgument

# JSON that this does not match holds no ``ExactNumber``, unless in an exponent beyond any float's.
MAY_BE_WRITTEN = re.compile(rb"\d[\d.]{15}|\.\d+0\s*[,}\]]")


class ExactNumber(float):
    """A number with more digits than a float holds, or with zeros at its end."""

    text: str

    def __repr__(self) -> str:
        return self.text

    @property
    def is_rounded(self) -> bool:
        """Programs also write a float with 17 digits, and mean no more by them."""
        return Decimal(self.text) not in (Decimal(float.__repr__(self)), Decimal(f"{self:.17g}"))


def read(text: str) -> float:
    """For ``json.loads(parse_float=)``."""
    try:
        number = float(text)
        is_same = Decimal(text) == Decimal(repr(number))
    except InvalidOperation:
        raise ValueError(f"{text:.40} is out of range") from None
    if is_same and not re.search(r"\.\d+0$", text):
        return number
    written = ExactNumber(text)
    written.text = text
    return written


def dumps(value: Any) -> str:
    """Return JSON in which each number is as it was written."""
    if isinstance(value, ExactNumber):
        return value.text
    if isinstance(value, dict):
        return "{" + ",".join(f"{dumps(name)}:{dumps(each)}" for name, each in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(dumps, value)) + "]"
    return json.dumps(value, ensure_ascii=False)


def fitted(value: Any, *annotations: Any, may_round: bool = False) -> Any:
    """Return the data with each ``ExactNumber`` in a form that its field reads exactly.

    One that has no type, and would be rounded, is refused unless it ``may_round``.
    """
    if not isinstance(value, ExactNumber | dict | list):
        return value
    kinds = [kind for each in annotations for kind in _alternatives(each)]
    if isinstance(value, ExactNumber):
        return _fitted_number(value, kinds, may_round)
    places = value.items() if isinstance(value, dict) else enumerate(value)
    inside = {
        place: fitted(each, *_inside(kinds, place), may_round=may_round) for place, each in places
    }
    return inside if isinstance(value, dict) else list(inside.values())


def _fitted_number(number: ExactNumber, kinds: list[Any], may_round: bool) -> Any:
    exact = Decimal(number.text)
    if Decimal in kinds and (float not in kinds or number.is_rounded):
        return number.text
    if float in kinds:
        return float(number)
    if int in kinds and abs(exact.adjusted()) < 1000:
        # As text, a fraction is refused. As a float, it might be rounded to a whole number.
        return int(exact) if exact == int(exact) else number.text
    if number.is_rounded and not may_round:
        raise InvalidArgument(
            f"{number.text:.60} would be rounded to {float(number)}, since no Decimal field is "
            "known to take it. Put it in double quotes, or round it yourself."
        )
    return float(number)


def _alternatives(annotation: Any) -> Iterator[Any]:
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin in (Annotated, Union, UnionType):
        for each in arguments[:1] if origin is Annotated else arguments:
            yield from _alternatives(each)
    elif isinstance(annotation, type) and getattr(annotation, "__pydantic_root_model__", False):
        yield from _alternatives(_fields(annotation)["root"])
    elif named := getattr(annotation, "__supertype__", getattr(annotation, "__value__", None)):
        yield from _alternatives(named)  # A NewType, or a type alias.
    else:
        yield annotation


def _inside(kinds: list[Any], place: str | int) -> Iterator[Any]:
    """Yield the types that the member of that name or index may have."""
    for kind in kinds:
        origin, arguments = get_origin(kind), get_args(kind)
        if origin is None:
            fields = _fields(kind)
            names = list(fields)[place : place + 1] if isinstance(place, int) else [place]
            yield from (fields[name] for name in names if name in fields)
        elif isinstance(origin, type) and issubclass(origin, Mapping):
            yield from arguments[1:]
        elif origin is tuple and ... not in arguments and isinstance(place, int):
            yield from arguments[place : place + 1]
        else:
            yield from arguments[:1]


def _fields(cls: Any) -> dict[str, Any]:
    if isinstance(cls, type) and issubclass(cls, BaseModel):
        fields = cls.model_fields.items()
        return {name: e.annotation for own, e in fields for name in (own, e.alias) if name}
    try:
        is_record = is_dataclass(cls) or issubclass(cls, dict | tuple)
        return get_type_hints(cls) if is_record else {}
    except (NameError, TypeError):
        return {}
