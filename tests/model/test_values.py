from datetime import datetime, time, timedelta
from decimal import Decimal
from zoneinfo import ZoneInfo

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from celery_sagas import InvalidArgument, Message, local_time
from celery_sagas.api import codec, keys, limits

NEW_YORK = ZoneInfo("America/New_York")
any_text = st.text(st.characters() | st.sampled_from("\x00\ud83d\ude00\uffff0a"))
quick = settings(derandomize=True, database=None, deadline=None, max_examples=150)


class Everything(Message):
    text: str = ""
    table: dict[str, list[str]] = {}
    data: bytes = b""
    amount: Decimal = Decimal(0)
    ratio: float = 0
    when: datetime | None = None


@quick
@given(
    st.builds(
        Everything,
        text=any_text,
        table=st.dictionaries(st.text() | st.just("\udc80"), st.lists(any_text, max_size=2)),
        data=st.binary(),
        amount=st.decimals(allow_nan=False, allow_infinity=False),
        ratio=st.floats(allow_nan=False),
    )
)
def test_any_string_bytes_or_number_survives_storage(message):
    assert codec.capture(message, 2**20)[1] == message


@quick
@given(any_text)
def test_escaped_text_is_storable_and_comes_back_exactly(text):
    stored = limits.escape(text)
    assert b"\x00" not in stored.encode()
    assert limits.unescape(stored) == text


@quick
@given(*[st.decimals(-(10**40), 10**40, places=2)] * 2)
def test_decimal_keys_have_equal_text_exactly_when_they_are_equal(first, second):
    assert keys.key_part(first) == keys.key_part(Decimal(f"{first:f}00"))
    assert (keys.key_part(first) == keys.key_part(second)) == (first == second)


def test_nine_in_the_morning_stays_nine_across_a_clock_change():
    stored = codec.capture(Everything(when=datetime(2031, 3, 8, 9, tzinfo=NEW_YORK)), 999)[1].when
    assert (stored + timedelta(days=2)).astimezone(NEW_YORK).hour == 10
    later = local_time(stored, zone="America/New_York", days=2, at=time(9))
    assert later.isoformat() == "2031-03-10T09:00:00-04:00"


@pytest.mark.parametrize(
    ("day", "at", "expected"),
    [((3, 9), time(2, 30), "03:30:00-04:00"), ((11, 2), time(1, 30), "01:30:00-04:00")],
)
def test_a_skipped_local_time_moves_forward_and_a_repeated_one_is_the_first(day, at, expected):
    start = datetime(2031, *day, 12, tzinfo=NEW_YORK)
    assert local_time(start, zone=NEW_YORK, days=0, at=at).isoformat().endswith(expected)


def test_an_unknown_zone_is_refused():
    with pytest.raises(InvalidArgument, match="not a time zone"):
        local_time(datetime.now(NEW_YORK), zone="New York", days=1, at=time(9))
