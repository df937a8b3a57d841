from contextlib import suppress
from datetime import datetime, timedelta, timezone
from zoneinfo import ZoneInfo

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from celery_sagas.api.errors import InvalidArgument
from celery_sagas.operations.times import (
    format_duration,
    format_relative,
    format_time,
    parse_duration,
    parse_time,
    parse_zone,
)

TEN = datetime(2031, 3, 4, 10, tzinfo=timezone.utc)
BERLIN, NEW_YORK = ZoneInfo("Europe/Berlin"), ZoneInfo("America/New_York")
seeded = settings(derandomize=True, max_examples=150, deadline=None, database=None)


@pytest.mark.parametrize(
    "typed",
    [
        "2031-03-04T10:00Z",
        "2031-03-04t10:00:00.000z",
        "2031-03-04 11:00 +01:00",
        "2031-03-04T11:00:00+0100",
        "2031-03-04 11:00:00+01",
        " 2031-03-04\N{NO-BREAK SPACE} 05:00 \N{MINUS SIGN}05:00 ",
        "2031-3-4 15:30 UTC+5:30",
        "2031/03/04 10:00 utc",
        "20310304T100000Z",
        "2031-03-04 10:00:00:000000 Z",
        "2031-03-04 11:00 europe/berlin",
        "2031-03-04 5am America/New York",
        "2031-03-04 7:00 PM Asia/Tokyo",
        "2031-03-04 12:00 a.m. -10:00",
        "2031-03-04 -10:00",
        "4 March 2031 10:00 GMT",
        "2031-03-04 15.30 Asia/Calcutta",
        "2031-03-04 12.00.00 Europe/Kiev",
        "2031-03-04 19h00 Japan",
        "Mar 4th, 2031 at 10:00 UTC",
        "Tue, 04 Mar 2031 10:00:00 +0000",
    ],
)
def test_a_time_is_read_however_it_is_typed(typed):
    assert parse_time(typed) == TEN
    assert parse_time(typed, zone=NEW_YORK) == TEN


def test_a_local_time_takes_the_given_zone_and_its_summer_time():
    assert parse_time("2031-03-04 11:00", zone=BERLIN) == TEN
    assert parse_time("2031-07-04 12:00", zone=BERLIN) == TEN.replace(month=7)


def test_a_day_added_to_a_typed_time_is_24_hours_across_a_clock_change():
    before = parse_time("2031-03-29 12:00", zone=BERLIN)
    assert (before + timedelta(days=1)).timestamp() - before.timestamp() == 86400


@pytest.mark.parametrize(
    ("typed", "hours"), [("+1d", 23), ("+24h", 24), ("+1.5d", 35), ("-1w", -168)]
)
def test_by_the_calendar_whole_days_keep_the_time_of_day(typed, hours):
    eve = TEN.replace(day=29)
    assert parse_time(typed, zone=BERLIN, now=eve, calendar=True) == eve + timedelta(hours=hours)


@pytest.mark.parametrize(
    ("typed", "hours"),
    [
        ("now", 0),
        ("+3d", 72),
        ("in 2 hours", 2),
        ("now - 1h", -1),
        ("-2h", -2),
        ("1 day ago", -24),
        ("Today 11.00 UTC", 1),
        ("tomorrow 9am Asia/Tokyo", 14),
    ],
)
def test_a_relative_time_counts_from_the_given_clock(typed, hours):
    assert parse_time(typed, now=TEN) == TEN + timedelta(hours=hours)


@pytest.mark.parametrize(
    ("typed", "zone", "advice"),
    [
        ("03/04/2031", BERLIN, "ambiguous.*year, month, day"),
        ("03.04.31 10:00Z", None, "ambiguous"),
        ("2031-03-04 10:00", None, "no time zone.*2031-03-04 10:00:00Z"),
        ("2031-03-04 10:00 CST", None, "not a time zone"),
        ("2031-03-04 10:00 EST", None, "not a time zone"),
        ("2031-10-26 02:30", BERLIN, r"happens twice.*02:30:00\+02:00 or .*02:30:00\+01:00"),
        ("2031-03-09 02:30", NEW_YORK, "does not exist in America/New_York"),
        ("2031-02-30 10:00Z", None, "not a real time"),
        ("2031-03-04 13:00 pm Z", None, "1..12"),
        ("9999-12-31 23:00 -05:00", None, "outside the years"),
        ("10.30", BERLIN, "has no day. Write today 10.30"),
        ("9am", BERLIN, "has no day"),
        ("1930384800", None, "not a time"),
        ("3d", None, r"Write \+3d"),
        ("", None, "not a time"),
        ("9" * 10_000, None, "too long"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_doubtful_time_is_refused_with_advice(typed, zone, advice):
    with pytest.raises(InvalidArgument, match=advice):
        parse_time(typed, zone=zone, now=TEN)


@pytest.mark.parametrize(
    ("typed", "seconds"),
    [
        ("3d", 259200),
        ("+3 Days", 259200),
        ("-90m", -5400),
        ("1h30m", 5400),
        ("1 hour and 30 minutes", 5400),
        ("1.5h", 5400),
        ("2w, 1s", 1209601),
    ],
)
def test_a_duration_is_read_however_it_is_typed(typed, seconds):
    assert parse_duration(typed) == timedelta(seconds=seconds)


@pytest.mark.parametrize(
    "typed", ["3", "", "d", "1 month", "1M", "1y", "1h30", "1,5h", "1d-2h", "--1d", "9" * 30 + "d"]
)
def test_a_doubtful_duration_is_refused(typed):
    with pytest.raises(InvalidArgument):
        parse_duration(typed)


def test_durations_are_shown_in_their_two_largest_units():
    assert format_duration(timedelta(days=3, hours=4, minutes=5)) == "3d 4h"
    assert format_duration(timedelta(days=-3, minutes=-5)) == "-3d"
    assert format_relative(TEN - timedelta(seconds=61), TEN) == "1m 1s ago"
    assert format_relative(TEN + timedelta(hours=2), TEN) == "in 2h"


@seeded
@given(
    st.datetimes(datetime(1980, 1, 1), datetime(2200, 1, 1), timezones=st.just(timezone.utc)),
    st.sampled_from(["UTC", "America/St_Johns", "Australia/Lord_Howe", "Europe/Dublin", "-03:30"]),
)
def test_a_shown_time_reads_back_as_the_same_instant(moment, zone):
    assert parse_time(format_time(moment, parse_zone(zone))) == moment.replace(microsecond=0)


PIECES = (
    "2031-03-04 0001-01-01 9999-12-31 T 10 :00 99 . , / - + Z UTC am d w now in ago today May ² ٣"
)


@settings(seeded, max_examples=400)
@given(st.lists(st.sampled_from([*PIECES.split(), " "]) | st.text(max_size=2), max_size=7))
def test_any_text_gives_a_value_or_advice(pieces):
    typed = "".join(pieces)
    with suppress(InvalidArgument):
        assert parse_time(typed, zone=BERLIN, now=TEN).astimezone(timezone.utc).tzinfo
    with suppress(InvalidArgument):
        assert abs(parse_duration(typed)) <= timedelta(days=365_000)
