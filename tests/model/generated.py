"""Generated models, with values for them, and an account of equality that shares no code."""

import dataclasses
import enum
import ipaddress
import math
import re
from collections import OrderedDict, deque
from collections.abc import Mapping, Sequence
from datetime import date, datetime, time, timedelta, timezone
from decimal import Decimal
from fractions import Fraction
from pathlib import PurePosixPath
from typing import Annotated, Any, Generic, Literal, NamedTuple, TypeVar
from uuid import UUID
from zoneinfo import ZoneInfo

import pydantic as pd
from hypothesis import reject
from hypothesis import strategies as st
from typing_extensions import TypeAliasType, TypedDict

from celery_sagas import DeclarationError, Message

T = TypeVar("T")


class Kind(NamedTuple):
    """An annotation. Its values are pairs: what is given, and what must then come back."""

    annotation: Any
    values: st.SearchStrategy


class Colour(str, enum.Enum):
    RED = "red"


class Size(enum.Enum):
    SMALL = 1
    PAIR = (1, 2)


class Access(enum.IntFlag):
    READ = 1
    WRITE = 2


class Cat(pd.BaseModel):
    kind: Literal["cat"] = "cat"


class Dog(pd.BaseModel):
    kind: Literal["dog"] = "dog"


class Puppy(Dog):
    weeks: int = 8


class Box(pd.BaseModel, Generic[T]):
    item: T


class Tree(pd.BaseModel):
    weight: float | None = None
    children: list["Tree"] = []


def kind(annotation, values):
    return Kind(annotation, values.map(lambda value: (value, value)))


def one_of(annotation, *values):
    return kind(annotation, st.sampled_from(values))


ZONES = [timezone.utc, timezone(timedelta(hours=-3.5)), ZoneInfo("Europe/Amsterdam")]
REPEATED_HOUR = datetime(2031, 10, 26, 2, 30, fold=1, tzinfo=ZONES[2])
moments = st.datetimes(
    datetime(1800, 1, 1), datetime(2200, 1, 1), timezones=st.none() | st.sampled_from(ZONES)
)
text = st.text(max_size=4) | st.sampled_from(["1", "2031-03-08", "NaN", "abcd", "\x00"])
floats = st.floats() | st.sampled_from([math.inf, math.nan])
PLAIN_KEYS = [kind(str, text), kind(int, st.integers()), kind(UUID, st.uuids())]
PLAIN = [
    *PLAIN_KEYS,
    kind(bool, st.booleans()),
    kind(float, floats),
    kind(bytes, st.binary(max_size=4)),
    kind(Decimal, st.decimals(allow_nan=False, allow_infinity=False)),
    kind(date, st.dates()),
    kind(timedelta, st.timedeltas()),
    kind(pd.PositiveInt, st.integers(1)),
    one_of(Colour, Colour.RED),
    one_of(Literal["a", 1], "a", 1),
]
HASHABLE = [
    *PLAIN,
    kind(datetime, moments | st.just(REPEATED_HOUR)),
    kind(time, st.times(timezones=st.none() | st.sampled_from(ZONES[:2]))),
    kind(Fraction, st.fractions()),
    kind(ipaddress.IPv6Address, st.ip_addresses(v=6)),
    kind(pd.StrictFloat, floats),
    kind(pd.SecretStr, st.sampled_from(["", "s3cret"]).map(pd.SecretStr)),
    kind(Annotated[int, pd.PlainSerializer(abs)], st.integers(-2, 2)),
    kind(Annotated[int, pd.PlainSerializer(str)], st.integers()),
    kind(Annotated[str, pd.AfterValidator(str.strip)], text.map(str.strip)),
    one_of(complex, 1 + 2j, -0.5j),
    one_of(Size, *Size),
    one_of(Access, Access.READ, Access.READ | Access.WRITE),
    one_of(PurePosixPath, PurePosixPath("a/b")),
    one_of(pd.AnyUrl, pd.AnyUrl("https://example.com/a")),
    one_of(re.Pattern, re.compile("a+"), re.compile("a+", re.IGNORECASE)),
    one_of(pd.ByteSize, pd.ByteSize(1024)),
    one_of(pd.SecretBytes, pd.SecretBytes(b"s3cret")),
    one_of(pd.SkipValidation[date], date(2031, 3, 8)),
]
# What cannot be had in an untyped field is expected as it was given, and so must be refused.
SHAPES = [
    *((value, value) for value in (None, 1, "a", [1.5, {"b": True}], b"\x00\xff", math.inf)),
    *((value, value) for value in (pd.SecretStr("s3cret"), {1: "a", "1": "b"}, [object])),
    ((1, {2}), [1, [2]]),
    ({1: Size.PAIR, None: Decimal("1.10")}, {"1": [1, 2], "None": "1.10"}),
    ({date(2031, 3, 8): UUID(int=0)}, {"2031-03-08": str(UUID(int=0))}),
    (REPEATED_HOUR, "2031-10-26T02:30:00+01:00"),
    (Puppy(), {"kind": "dog", "weeks": 8}),
    (Box[Dog](item=Puppy(weeks=9)),) * 2,
]
OTHERS = [
    Kind(Any, st.sampled_from(SHAPES)),
    one_of(pd.JsonValue, {"a": [1, None]}, 2.5),
    one_of(Dog, Dog(), Puppy()),
    one_of(pd.SerializeAsAny[Dog], Dog(), Puppy()),
    one_of(Annotated[Cat | Dog, pd.Field(discriminator="kind")], Cat(), Dog(), Puppy()),
    one_of(Tree, Tree(children=[Tree(weight=1)]), Tree(children=[Tree(weight=math.inf)])),
    Kind(pd.Json[list[int]], st.just(("[1]", [1]))),
    Kind(pd.Base64Bytes, st.just((b"AP8=", b"\x00\xff"))),
    Kind(Annotated[int, pd.AfterValidator(lambda n: n * 2)], st.sampled_from([(0, 0), (1, 2)])),
]


def halves(build):
    return lambda pairs: tuple(build([pair[half] for pair in pairs]) for half in (0, 1))


def many(annotation, item, build):
    return Kind(annotation, st.lists(item.values, max_size=3).map(halves(build)))


def table(annotation, key, item, build=dict):
    entries = st.tuples(key.values, item.values).map(halves(tuple))
    return many(annotation, Kind(None, entries), build)


def union(first, second):
    return Kind(first.annotation | second.annotation, first.values | second.values)


class Record(NamedTuple):
    """What must come back for a model or dataclass, which could not be built from it."""

    cls: type
    fields: dict[str, Any]


def record(cls, kinds):
    def build(pairs):
        given, expected = ({name: pair[half] for name, pair in pairs.items()} for half in (0, 1))
        if issubclass(cls, pd.RootModel):
            return cls(given["root"]), Record(cls, expected)
        if issubclass(cls, pd.BaseModel):
            return cls.model_validate(given, by_name=True, by_alias=False), Record(cls, expected)
        return cls(**given), Record(cls, expected)

    return Kind(cls, st.fixed_dictionaries({n: k.values for n, k in kinds.items()}).map(build))


FIELDS = [{}, {}, {}, {"alias": "other"}, {"alias": "a"}, {"exclude": True, "default": None}]
CONFIGS = [{}, {}, {"frozen": True}, {"extra": "forbid"}, {"ser_json_timedelta": "float"}]
CONFIGS += [{"ser_json_bytes": "hex"}, {"ser_json_inf_nan": "constants"}]


@st.composite
def models(draw, kinds, base=pd.BaseModel, fields=FIELDS, configs=CONFIGS):
    chosen = {name: draw(kinds) for name in "ab"[: draw(st.integers(1, 2))]}
    namespace = {name: pd.Field(**draw(st.sampled_from(fields))) for name in chosen}
    namespace["__annotations__"] = {name: each.annotation for name, each in chosen.items()}
    namespace["model_config"] = draw(st.sampled_from(configs))
    if namespace["model_config"].get("extra") == "allow":
        chosen["more"] = OTHERS[0]
    try:
        cls = type(base)("Generated", (base,), {**namespace, "__module__": __name__})
    except DeclarationError:
        reject()
    return record(cls, chosen)


def around(item, key):
    """Every way to hold a value of that kind."""
    a, k = item.annotation, key.annotation

    class Pair(NamedTuple):
        first: a
        second: a

    both = st.tuples(item.values, item.values)
    plain_dataclass = dataclasses.make_dataclass("Data", [("a", a)])
    return [
        lambda: many(list[a], item, list),
        lambda: many(tuple[a, ...], item, tuple),
        lambda: table(dict[k, a], key, item),
        lambda: many(frozenset[k], key, frozenset),
        lambda: many(set[k], key, set),
        lambda: Kind(a | None, item.values | st.just((None, None))),
        lambda: Kind(tuple[a, a], both.map(halves(tuple))),
        lambda: many(deque[a], item, deque),
        lambda: many(Sequence[a], item, list),
        lambda: table(Mapping[k, a], key, item),
        lambda: table(OrderedDict[k, a], key, item, OrderedDict),
        lambda: Kind(Pair, both.map(halves(Pair._make))),
        lambda: Kind(
            TypedDict("Typed", {"a": a}), item.values.map(lambda p: [{"a": v} for v in p])
        ),
        lambda: Kind(TypeAliasType("Alias", a), item.values),
        lambda: record(pd.RootModel[a], {"root": item}),
        lambda: record(Box[a], {"item": item}),
        lambda: record(pd.dataclasses.dataclass(plain_dataclass), {"a": item}),
    ]


def holders(items, keys, first=None):
    ways = st.builds(around, items, st.sampled_from(keys))
    return ways.flatmap(lambda found: st.sampled_from(found[:first])).map(lambda make: make())


hashable = st.sampled_from(HASHABLE)
unions = st.builds(union, *[st.sampled_from(HASHABLE[:-1])] * 2)
kinds = st.recursive(
    hashable | st.sampled_from(OTHERS) | unions,
    lambda inner: (
        holders(inner, [each for each in HASHABLE if each.annotation is not float]) | models(inner)
    ),
    max_leaves=4,
)
messages = models(kinds, Message, FIELDS[:-1], [*CONFIGS, {"extra": "allow"}])
plain_kinds = st.recursive(
    st.sampled_from(PLAIN), lambda inner: holders(inner, PLAIN_KEYS, first=7), max_leaves=4
)
plain_messages = models(plain_kinds, Message, [{}], CONFIGS[:4])


def canonical(value):
    """A form in which == means that nothing was lost."""
    if isinstance(value, Record):
        return value.cls.__name__, canonical(value.fields)
    if isinstance(value, pd.BaseModel):
        return type(value).__name__, canonical(dict(value))
    if dataclasses.is_dataclass(value):
        return type(value).__name__, canonical(vars(value))
    if isinstance(value, Mapping):
        return "dict", frozenset((canonical(k), canonical(v)) for k, v in value.items())
    if isinstance(value, set | frozenset):
        return "set", frozenset(map(canonical, value))
    for sequence in (list, tuple, deque):
        if isinstance(value, sequence):
            return sequence.__name__, tuple(map(canonical, value))
    if isinstance(value, datetime) and value.tzinfo:
        return "instant", value.replace(tzinfo=None) - value.utcoffset()
    return ("not a number",) if isinstance(value, float) and math.isnan(value) else value
