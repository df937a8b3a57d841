import copy
import dataclasses
import json
from collections.abc import Iterable

import pydantic as pd
import pytest
from typing_extensions import TypedDict

from celery_sagas import InvalidArgument, Message, Saga, starts
from celery_sagas.api.definition import SagaDefinition
from celery_sagas.api.state import unknown_fields


class Placed(Message):
    id: str


class Order(Saga, key="id"):
    id: str
    contact: str = ""

    @starts
    def placed(self, message: Placed, ctx): ...


class Line(pd.BaseModel):
    sku: str


@dataclasses.dataclass
class Parcel:
    sku: str


class Label(TypedDict):
    sku: str


def load(cls, **stored):
    return SagaDefinition(cls).load(json.dumps({"id": "1", **stored}).encode(), 1)


def dump(saga, max_bytes=999):
    return json.loads(SagaDefinition(type(saga)).dump(saga, max_bytes))


@pytest.mark.parametrize("config", [{}, {"validate_assignment": True}])
@pytest.mark.parametrize("copied", [copy.copy, copy.deepcopy, lambda saga: saga])
def test_an_unknown_field_is_written_back_and_no_handler_sees_it(config, copied):
    class Configured(Order):
        model_config = config

    saga = copied(load(Configured, email={"to": ["ada", 2**70, "\udc80"]}))
    saga.contact = "new"
    assert dump(saga) == {"id": "1", "contact": "new", "email": {"to": ["ada", 2**70, "\udc80"]}}
    assert saga == Configured(id="1", contact="new")
    assert saga.model_dump() == dict(saga) == {"id": "1", "contact": "new"}
    assert unknown_fields(saga) == ["email"]


@pytest.mark.parametrize("item", [Line, Parcel, Label])
def test_a_nested_unknown_field_follows_its_object(item):
    class Nested(Order):
        lines: list[item] = []
        shipped: dict[int, item | None] = {}

    saga = load(Nested, lines=[{"sku": sku, "note": sku * 2} for sku in "abc"])
    assert unknown_fields(saga) == ["lines.note"]
    saga.shipped[7] = saga.lines.pop(1)
    saga.lines[0] = item(sku="z")
    stored = dump(saga)
    assert stored["lines"] == [{"sku": "z"}, {"sku": "c", "note": "cc"}]
    assert stored["shipped"] == {"7": {"sku": "b", "note": "bb"}}


class ByAlias(Order):
    contact: str = pd.Field("", validation_alias=pd.AliasChoices("email", "contact"))


class ByValidator(Order):
    @pd.model_validator(mode="before")
    @classmethod
    def rename(cls, data):
        return {**data, "contact": data["email"]} if "email" in data else data


@pytest.mark.parametrize("cls", [ByAlias, ByValidator])
def test_an_old_name_that_the_class_reads_is_not_unknown(cls):
    saga = load(cls, email="old")
    assert (saga.contact, unknown_fields(saga)) == ("old", [])
    assert dump(saga) == {"id": "1", "contact": "old"}


def test_a_kept_field_never_overwrites_a_declared_one():
    saga = load(ByValidator, email="old", contact="old", phone="1")
    saga.contact = "new"
    assert dump(saga) == {"id": "1", "contact": "new", "phone": "1"}


def test_upgrade_state_removes_a_field_for_good():
    class Upgraded(Order, version=2):
        @classmethod
        def upgrade_state(cls, state, version):
            state["contact"] = state.pop("email")
            return state

    assert dump(load(Upgraded, email="a", phone="1")) == {"id": "1", "contact": "a", "phone": "1"}


def test_looking_for_unknown_fields_does_not_use_up_an_iterable():
    class Lazy(Order):
        numbers: Iterable[int] = ()

    assert list(load(Lazy, numbers=[1, 2]).numbers) == [1, 2]


def test_kept_fields_count_towards_the_size_limit():
    with pytest.raises(InvalidArgument, match="sagas_max_bytes"):
        dump(load(Order, email="x" * 100), max_bytes=100)
