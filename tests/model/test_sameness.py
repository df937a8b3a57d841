import dataclasses
import math
from datetime import date, datetime, timedelta, timezone
from decimal import Decimal
from functools import cached_property
from typing import Annotated, Any
from uuid import UUID

import pydantic as pd
import pytest

from celery_sagas import InvalidArgument, Message
from celery_sagas.api import codec
from tests.model.generated import REPEATED_HOUR, Box, Colour, Dog, Puppy, Tree

DAY = date(2031, 3, 8)


class Login(pd.BaseModel):
    password: pd.SecretStr


class Entity(pd.BaseModel):
    id: int
    note: str = pd.Field("", exclude=True)

    def __eq__(self, other):
        return self.id == other.id


@dataclasses.dataclass
class Line:
    price: Decimal


class Money:
    def __init__(self, cents):
        self.cents = cents


def money(write):
    read = pd.PlainValidator(lambda value: value if isinstance(value, Money) else Money(value))
    return Annotated[Money, read, pd.PlainSerializer(write)]


def assigned(annotation, value):
    """A message with a value that no validation has seen, as a handler leaves its state."""
    return pd.create_model("Note", __base__=Message, x=(annotation, ...)).model_construct(x=value)


@pytest.mark.parametrize(
    ("annotation", "value", "words"),
    [
        (list[Dog], [Dog(), Puppy()], "Note.x.1 would change from Puppy to Dog"),
        (dict[str, Login], {"a": Login(password="s3cret")}, "Note.x.a.password would come back"),
        (Tree, Tree(children=[Tree(weight=math.inf)]), "Note.x.children.0.weight .* to None"),
        (Entity, Entity(id=1, note="s3cret"), "Note.x.note would come back as a different str"),
        (dict[str, Any], {"raw": [b"s3cret"]}, "Note.x.raw.0 would change from bytes to str"),
        (Any, {"a": Login(password="s3cret")}, "Note.x.a.password would change from SecretStr"),
        (Any, {b"s3cret": 1}, "Note.x has a key that would change from bytes to str"),
        (Any, {1: "a", "1": "b"}, "Note.x would come back with 1 items in place of 2"),
        (Any, {"a": [1, 2, object()]}, "Note.x.a.2 cannot be stored as JSON"),
        (list[Box[bytes]], [Box[bytes](item=b"\xff")], "Note.x.0.item cannot be stored as JSON"),
        (tuple[Any, str | date], (DAY, DAY), "Note.x.1 would change from date to str"),
        (str, b"abcd", "Note.x would come back as a different str"),
        (Annotated[int, pd.AfterValidator(lambda n: n + 1)], 1, "Note.x would come back"),
        (datetime, datetime(2031, 1, 1, tzinfo=timezone(timedelta(seconds=61))), "Note.x would"),
        (money(lambda value: value.cents // 100), Money(250), "Note.x would come back"),
        (pd.PositiveInt, 0, "Note is not valid: x: "),
    ],
)
def test_what_would_be_lost_is_refused_with_its_path_and_not_its_value(annotation, value, words):
    with pytest.raises(InvalidArgument, match=words) as refusal:
        codec.dump(assigned(annotation, value), 999)
    assert "s3cret" not in str(refusal.value)


@pytest.mark.parametrize(
    ("annotation", "value", "expected"),
    [
        (date, "2031-03-08", DAY),
        (str, UUID(int=0), str(UUID(int=0))),
        (list[str], [UUID(int=0)], [str(UUID(int=0))]),
        (Decimal, 0.1, Decimal("0.1")),
        (list[int], (1, 2), [1, 2]),
        (set[int], [1, 1], {1}),
        (list[int], map(abs, [-1]), [1]),
        (dict[int, str], {"1": "a"}, {1: "a"}),
        (Colour, "red", Colour.RED),
        (list[Dog], [{"kind": "dog"}], [Dog()]),
        (Box[int], Box(item=1), Box[int](item=1)),
        (Box[date], Box[date].model_construct(item="2031-03-08"), Box[date](item=DAY)),
        (Line, Line(0.1), Line(Decimal("0.1"))),
        (Annotated[str, pd.AfterValidator(str.lower)], "Ada", "ada"),
        (Entity, Entity(id=1), Entity(id=1)),
        (Dog | Puppy, Puppy(), Puppy()),
        (datetime, REPEATED_HOUR, datetime(2031, 10, 26, 1, 30, tzinfo=timezone.utc)),
        (Any, Line(Decimal(1)), {"price": "1"}),
        (dict, {(1, "a"): {DAY}}, {"1,a": ["2031-03-08"]}),
    ],
)
def test_a_conversion_that_loses_nothing_is_accepted(annotation, value, expected):
    assert codec.capture(assigned(annotation, value), 999)[1].x == expected


def test_an_object_that_has_no_equality_is_compared_by_its_contents():
    message = assigned(money(lambda value: value.cents), Money(250))
    assert codec.capture(message, 999)[1].x.cents == 250


def test_a_validator_may_bring_a_derived_field_up_to_date():
    class Cart(Message):
        prices: list[int] = []
        total: int = 0

        @pd.model_validator(mode="after")
        def add_up(self):
            self.total = sum(self.prices)
            return self

    cart = Cart()
    cart.prices.append(3)
    assert codec.capture(cart, 999)[1].total == 3


def test_a_secret_with_a_serializer_that_reveals_it_is_stored():
    reveal = pd.PlainSerializer(pd.SecretStr.get_secret_value)
    message = assigned(Annotated[pd.SecretStr, reveal], pd.SecretStr("s3cret"))
    assert codec.capture(message, 999)[1].x.get_secret_value() == "s3cret"


def test_a_plain_class_is_not_compared_field_by_field(monkeypatch):
    monkeypatch.delattr("celery_sagas.api.sameness.difference")
    assert codec.dump(assigned(dict[str, list[int]], {"a": [1]}), 999) == b'{"x":{"a":[1]}}'


def test_a_class_is_not_plain_if_it_holds_more_than_its_fields():
    class Plain(Message):
        x: int = 0

    class Private(Plain):
        _seen: int = 0

    class Cached(Plain):
        double = cached_property(lambda self: self.x * 2)

    class Open(Plain):
        model_config = pd.ConfigDict(extra="allow")

    classes = (Plain, Private, Cached, Open)
    assert [codec.is_plain(cls) for cls in classes] == [True, False, False, False]


def test_fields_may_have_the_names_that_pydantics_schemas_use():
    names = dict.fromkeys(("type", "name", "mode", "items_schema", "choices"), (Dog, Dog()))
    cls = pd.create_model("Named", __base__=Message, **names)
    assert codec.capture(cls(), 999)[1] == cls()
    with pytest.raises(InvalidArgument, match=r"Named\.mode would change"):
        codec.dump(cls(mode=Puppy()), 999)


def test_a_deep_tree_is_compared_to_its_last_leaf():
    tree = Tree(weight=math.inf)
    for _ in range(90):
        tree = Tree(children=[tree])
    with pytest.raises(InvalidArgument, match="weight would change from float to None"):
        codec.dump(assigned(Tree, tree), 9999)
