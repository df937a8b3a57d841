import os

import pytest
from hypothesis import HealthCheck, given, reject, settings
from hypothesis import strategies as st
from pydantic import ValidationError

from celery_sagas import InvalidArgument
from celery_sagas.api import codec
from tests.model.generated import canonical, messages, plain_messages

pytestmark = pytest.mark.slow

seeded = settings(
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=int(os.environ.get("SAGAS_TEST_EXAMPLES", "300")),
    suppress_health_check=list(HealthCheck),
)


def draw(data, kind):
    try:
        return data.draw(kind.values)
    except ValidationError:
        reject()


def unchecked(message):
    try:
        return canonical(codec.load(type(message), codec.write(message)))
    except (ValueError, TypeError):
        return None


@seeded
@given(messages, st.data())
def test_a_value_is_refused_exactly_when_it_would_not_come_back(kind, data):
    message, expected = draw(data, kind)
    try:
        _, back = codec.capture(message, 2**20)
    except InvalidArgument as error:
        assert unchecked(message) != canonical(expected), error
        assert str(error).startswith(("Generated.", "Generated is not valid: "))
        assert not codec.is_plain(type(message))
    else:
        assert canonical(back) == canonical(expected)


@seeded
@given(plain_messages, st.data())
def test_every_value_of_a_plain_class_comes_back_with_no_check(kind, data):
    message, expected = draw(data, kind)
    assert codec.is_plain(type(message))
    assert unchecked(message) == canonical(expected)
