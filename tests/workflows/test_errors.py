"""What a step raises is the same after it has passed through the record."""

import json
import sys

import pytest
from pydantic import BaseModel, ValidationError, field_validator

from celery_sagas.workflows import raised, records
from tests.workflows.test_flow import Placed, Said, flow_of, said

needs_groups = pytest.mark.skipif(sys.version_info < (3, 11), reason="It has no exception groups.")
Group = __builtins__.get("ExceptionGroup", Exception)


class Card(BaseModel):
    number: int
    name: str = ""

    @field_validator("name")
    @classmethod
    def is_short(cls, name):
        raise ValueError("it is {too} long")


class Secret(BaseModel, hide_input_in_errors=True):
    number: int


class Slotted(Exception):
    __slots__ = ("code",)


class Declines(Group):
    def __new__(cls, errors, *, bank):
        made = super().__new__(cls, "declined", errors)
        made.bank = bank
        return made

    def __init__(self, errors, *, bank):
        super().__init__("declined", errors)


def caught(function, *args, **kwargs):
    with pytest.raises(Exception) as info:
        function(*args, **kwargs)
    return info.value


def through_the_record(error):
    return raised.restored(json.loads(json.dumps(raised.stored(error, None))))


@pytest.mark.parametrize(
    "error",
    [
        caught(Card, number="x"),
        caught(Card, other={"a": (1, 2)}),
        caught(Card, number=1, name="Ann"),
        caught(Card.model_validate_json, "[1]"),
        caught(Secret, number="hush"),
    ],
)
def test_a_validation_error_keeps_its_input_and_its_text(error):
    again = through_the_record(error)
    assert (type(again), str(again)) == (ValidationError, str(error))
    assert repr(again.errors(include_url=False)) == repr(error.errors(include_url=False))


@pytest.mark.parametrize(
    ("error", "fields"),
    [
        (caught(b"a\xff".decode), ["encoding", "object", "start", "end", "reason"]),
        (caught(compile, "1 +", "rule", "eval"), ["msg", "filename", "lineno", "offset", "text"]),
        (OSError(2, "gone", "a", None, "b"), ["errno", "filename", "filename2"]),
        (ImportError("no", name="a", path="b"), ["name", "path"]),
        (caught(int, "x"), ["__suppress_context__"]),
    ],
)
def test_a_built_in_error_keeps_its_fields(error, fields):
    again = through_the_record(error)
    assert str(again) == str(error)
    assert [getattr(again, each) for each in fields] == [getattr(error, each) for each in fields]


def test_an_error_keeps_its_slots():
    error = Slotted()
    error.code = 7
    assert through_the_record(error).code == 7


@needs_groups
def test_a_group_keeps_its_class_its_members_and_their_causes():
    first, second = KeyError("a"), ValueError("b")
    second.__cause__ = first
    group = Declines([first, Group("inner", [second])], bank="north")
    first.__context__ = group
    again = through_the_record(group)
    assert (repr(again), str(again), again.bank) == (repr(group), str(group), "north")
    assert again.exceptions[1].exceptions[0].__cause__ is again.exceptions[0]


@pytest.mark.every_database
@needs_groups
def test_a_workflow_catches_a_steps_group_warm_and_cold(harness):
    def check(ctx):
        raise Group("both", [KeyError("a"), caught(Card, number="x")])

    async def code(flow, placed):
        try:
            await flow.step(check)
        except Group as group:
            for _ in range(2):
                [invalid] = group.subgroup(ValidationError).exceptions
                flow.publish(Said(what=[group.message, invalid.errors()[0]["input"]]))
                await flow.sleep(1)

    h = harness(flow_of(code))
    h.send(Placed()), records.cache.clear(), h.advance(2)
    assert said(h) == [["both", "x"]] * 2
