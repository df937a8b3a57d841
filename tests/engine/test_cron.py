"""Timeouts and tasks that repeat, and calendar months."""

from datetime import datetime, time, timedelta, timezone
from zoneinfo import ZoneInfo

import pytest
from celery import signature
from celery.schedules import crontab

from celery_sagas import ChangeRejected, InvalidArgument, NotFound, Unrecoverable, local_time
from celery_sagas.api.cron import Cron
from celery_sagas.tasks.statements import TaskRows
from tests.engine.parts import Note, Open, Ring, diary, fails
from tests.support.racing import before_the_next

BERLIN = ZoneInfo("Europe/Berlin")


def utc(*parts):
    return datetime(*parts, tzinfo=timezone.utc)


def weekly(saga, message, ctx):
    ctx.request_timeout(Ring(), cron="0 9 * * mon", zone="Europe/Berlin", name="weekly")


@pytest.fixture
def e(endpoint):
    e = endpoint(cls := diary(on_open=weekly, on_note=weekly))
    e.now, e.cls = utc(2031, 3, 22), cls
    return e


def due(e):
    return [each.due_at for each in e.timeouts.list()]


@pytest.mark.every_database
def test_a_timeout_repeats_across_a_clock_change_until_it_is_cancelled(e):
    e.run(Open())
    assert due(e) == [utc(2031, 3, 24, 8)]
    e.advance(days=3)
    assert due(e) == [utc(2031, 3, 31, 7)]
    e.advance(days=30)
    assert (e.state(e.cls, "k").seen.count("ring"), due(e)) == (2, [utc(2031, 4, 28, 7)])
    e.timeouts.cancel(e.timeouts.list()[0])
    assert due(e) == []


def test_moving_an_occurrence_moves_only_that_one_and_asking_again_changes_nothing(e):
    e.run(Open())
    moved = e.timeouts.reschedule(e.timeouts.list()[0], delay=60)
    e.run(Note())
    assert e.timeouts.list() == [moved] and moved.cron == "0 9 * * MON"
    e.advance(60)
    assert due(e) == [utc(2031, 3, 31, 7)]


def test_an_operator_moves_an_occurrence_past_later_ones_and_those_still_fire(e):
    e.run(Open())
    moved = e.timeouts.reschedule(e.timeouts.list()[0], at=utc(2031, 4, 9))
    e.run(Note())
    assert (moved.cron, due(e)) == (None, [utc(2031, 3, 31, 7), utc(2031, 4, 9)])
    for _ in range(3):
        e.advance(days=7)
    assert (e.state(e.cls, "k").seen.count("ring"), due(e)) == (3, [utc(2031, 4, 14, 7)])
    assert e.rows("sagas")[0].pending_timeouts == 1


def test_cancelling_a_named_rule_cancels_the_occurrence_that_was_moved_out_of_it(endpoint):
    e = endpoint(
        diary(on_open=weekly, on_note=lambda saga, message, ctx: ctx.cancel_timeout(name="weekly"))
    )
    e.now = utc(2031, 3, 22)
    e.run(Open())
    e.timeouts.reschedule(e.timeouts.list()[0], at=utc(2031, 4, 9))
    assert len(due(e)) == 2
    e.run(Note())
    assert due(e) == []


def test_asking_again_for_a_rule_with_no_name_does_not_double_it(endpoint):
    def daily(saga, message, ctx):
        for text in "ab":
            ctx.request_timeout(Ring(text=text), cron="@daily")

    e = endpoint(diary(on_open=daily, on_ring=daily))
    e.run(Open()), e.advance(days=1)
    assert sorted(each.message.text for each in e.timeouts.list()) == ["a", "b"]


@pytest.mark.every_database
def test_discarding_a_failed_occurrence_keeps_the_rule(endpoint):
    e = endpoint(diary(on_open=weekly, on_ring=fails(1, Unrecoverable)))
    e.now = utc(2031, 3, 22)
    e.run(Open()), e.advance(days=3)
    e.failed.discard(e.failed.list()[0])
    assert due(e) == [utc(2031, 3, 31, 7)]


@pytest.mark.every_database
def test_a_rule_goes_on_past_a_failed_occurrence_and_retrying_that_does_not_double_it(endpoint):
    e = endpoint(cls := diary(on_open=weekly, on_note=weekly, on_ring=fails(1, Unrecoverable)))
    e.now = utc(2031, 3, 22)
    e.run(Open()), e.advance(days=3), e.run(Note()), e.advance(days=7)
    assert e.state(cls, "k").seen.count("ring") == 1
    e.failed.retry(e.failed.list()[0]), e.run()
    assert (e.state(cls, "k").seen.count("ring"), due(e)) == (2, [utc(2031, 4, 7, 7)])
    assert e.rows("sagas")[0].pending_timeouts == 1


def published(e):
    return [(row.type, row.message_id) for row in e.publisher.published]


def test_a_task_repeats_under_one_id_for_each_occurrence(e, endpoint):
    def schedule(*args):
        return e.schedule(signature("nightly", args), cron="0 3 * * *", key="nightly")

    first = schedule()
    other = endpoint(endpoint=e.endpoint)
    e.now = other.now = utc(2031, 3, 25, 4)
    assert schedule(1) == first
    e.run(), other.run()
    assert published(e) + published(other) == [("nightly", first)]
    [task] = e.schedules.list()
    assert (task.due_at, task.cron) == (utc(2031, 3, 26, 3), "0 3 * * *") and task.id != first
    assert e.unschedule("nightly") is True and e.schedules.list() == []


@pytest.mark.every_database
@pytest.mark.parametrize("when", [{"cron": "@daily"}, {"delay": 86_400}])
def test_a_scheduled_task_is_listed_moved_triggered_and_cancelled(e, when):
    ids = [e.schedule(signature(key), key=key, **when) for key in "ab"]
    moved = e.schedules.reschedule("a", delay=timedelta(hours=36))
    assert [each.id for each in e.schedules.list()] == ids[::-1]
    assert e.schedules.list(after=e.schedules.get("b")) == [moved]
    e.schedules.trigger(ids[0]), e.schedules.cancel("b"), e.run()
    assert published(e) == [("a", ids[0])]
    assert [each.due_at for each in e.schedules.list()] == [utc(2031, 3, 24)] * ("cron" in when)
    with pytest.raises(NotFound):
        e.schedules.cancel("b")


def test_a_key_has_one_task_whether_or_not_it_repeats(e):
    for when in ({"delay": 5}, {"cron": "@daily"}, {"delay": 5}):
        id = e.schedule(signature("a"), key="a", **when)
        assert [each.id for each in e.schedules.list()] == [id]


@pytest.mark.parametrize(
    ("options", "advice"),
    [
        ({"cron": "0 9 * *"}, "is not a rule"),
        ({"cron": "0 9 * * * *"}, "five fields"),
        ({"cron": "0 9 1-7 * MON"}, "both"),
        ({"cron": timedelta(hours=1)}, "text or Celery's crontab"),
        ({"cron": crontab(nowfun=datetime.now)}, "nowfun"),
        ({"cron": "@daily", "overlap": "wait"}, "not one of"),
        ({"delay": 5, "overlap": "skip"}, "needs one"),
        ({"cron": "0 0 30 2 *"}, "day-of-month"),
        ({"cron": "@daily", "zone": "Berlin"}, "not a time zone"),
        ({"cron": "@daily", "delay": 5}, "only one"),
        ({"zone": "UTC", "delay": 5}, "needs one"),
        ({"cron": "@daily", "key": None}, "needs key="),
    ],
)
def test_a_bad_rule_is_refused(e, options, advice):
    with pytest.raises(InvalidArgument, match=advice):
        e.schedule(signature("a"), **{"key": "a", **options})


@pytest.mark.parametrize(
    ("rule", "start", "expected"),
    [
        # 02:30 is skipped on 30 March 2031, and comes twice on 26 October.
        ("30 2 * * *", utc(2031, 3, 29, 12), [utc(2031, 3, 30, 1), utc(2031, 3, 31, 0, 30)]),
        ("30 2 * * *", utc(2031, 10, 25, 12), [utc(2031, 10, 26, 0, 30), utc(2031, 10, 27, 1, 30)]),
        ("30 2 * * *", utc(2031, 10, 26, 1, 10), [utc(2031, 10, 27, 1, 30)]),
        ("0 * * * *", utc(2031, 10, 25, 23, 30), [utc(2031, 10, 26, hour) for hour in (0, 1, 2)]),
        ("0 12 29 2 *", utc(2031, 1, 1), [utc(2032, 2, 29, 11), utc(2036, 2, 29, 11)]),
        ("0 12 L * *", utc(2031, 2, 1), [utc(2031, 2, 28, 11), utc(2031, 3, 31, 10)]),
    ],
)
def test_awkward_days(rule, start, expected):
    cron = Cron.checked(rule, BERLIN, None)
    assert [start := cron.after(start) for _ in expected] == expected


@pytest.mark.parametrize(
    ("months", "day"),
    [(1, (2031, 2, 28)), (2, (2031, 3, 31)), (13, (2032, 2, 29)), (-2, (2030, 11, 30))],
)
def test_a_month_later_is_the_same_day_or_the_months_last(months, day):
    start = datetime(2031, 1, 31, 0, 30, tzinfo=BERLIN).astimezone(timezone.utc)
    assert local_time(start, zone=BERLIN, months=months) == datetime(*day, 0, 30, tzinfo=BERLIN)
    assert local_time(start, zone=BERLIN, months=months, at=time(9)).hour == 9


@pytest.mark.parametrize(
    "text",
    [
        "0 9 * * sat-sun",
        "0 22-2 * * *",
        "50-10/7 9 * * Monday,friday",
        "0 0 28-2 november-feb *",
        "*/20 */5 * * fri-tues/2",
        "0 9 1-7 * mon",
        "30 12 29 2 sun-tue",
    ],
)
def test_a_rule_names_the_times_that_it_names_in_beat(text):
    minute, hour, day, month, weekday = text.split()
    beat = crontab(minute, hour, weekday, day, month)
    rules = [beat, text] if "*" in (day, weekday) else [beat]
    days = (utc(2031, 1, 1) + timedelta(days=n) for n in range(1, 4000))
    expected = [
        each.replace(hour=h, minute=m)
        for each in days
        if each.day in beat.day_of_month
        and each.month in beat.month_of_year
        and each.isoweekday() % 7 in beat.day_of_week
        for h in sorted(beat.hour)
        for m in sorted(beat.minute)
    ][:50]
    for rule in rules:
        cron, at = Cron.checked(rule, None, None), utc(2031, 1, 1, 23, 59)
        assert expected and [at := cron.after(at) for _ in expected] == expected


def test_a_stored_rule_that_is_now_refused_keeps_its_meaning():
    assert Cron("0 9 1-7 * MON", "UTC").after(utc(2031, 1, 1, 10)) == utc(2031, 1, 2, 9)


def test_a_crontab_holds_in_the_apps_zone(endpoint):
    e = endpoint(diary(on_open=lambda _, __, ctx: ctx.request_timeout(Ring(), cron=crontab(0, 9))))
    e.app.conf.timezone, e.now = "Europe/Berlin", utc(2031, 3, 22)
    e.run(Open()), e.schedule(signature("a"), cron=crontab(0, 9), key="a")
    assert due(e) == [e.schedules.get("a").due_at] == [utc(2031, 3, 22, 8)]


def nightly(e, *args):
    return e.schedule(signature("nightly", args), cron="0 3 * * *", key="nightly")


def days_of_runs(e, days):
    """Let half-days pass, and give the day and hour by which each run was published."""
    found = []
    for _ in range(2 * days):
        before = len(published(e))
        e.advance(hours=12)
        found += [(e.now.day, e.now.hour)] * (len(published(e)) - before)
    return found


def test_a_run_that_is_moved_past_others_drops_none(e):
    first = nightly(e)
    assert e.schedules.reschedule("nightly", at=utc(2032, 1, 1)).id == first
    assert e.schedules.reschedule(first, at=utc(2031, 3, 24, 20)).due_at == utc(2031, 3, 24, 20)
    nightly(e)
    assert e.schedules.get("nightly").later_runs == {first: utc(2031, 3, 24, 20)}
    assert days_of_runs(e, 4) == [(23, 12), (24, 12), (25, 0), (25, 12)]
    assert published(e)[2] == ("nightly", first)


def test_an_extra_run_and_a_skip_leave_the_other_runs(e):
    first = nightly(e)
    extra = e.schedules.run_now("nightly")
    e.run()
    assert published(e) == [("nightly", extra)] and e.schedules.get("nightly").id == first
    assert e.schedules.skip("nightly").due_at == utc(2031, 3, 23, 3)
    assert days_of_runs(e, 2) == [(23, 12)]


@pytest.mark.every_database
def test_a_pause_outlasts_a_deploy_and_the_retention_and_its_runs_are_not_made_up(e):
    nightly(e), e.schedules.pause("nightly", actor="ann"), nightly(e, "new")
    e.advance(days=8), e.dispatcher.prune()
    assert [each.actor for each in e.schedules.history("nightly")] == ["ann"]
    with pytest.raises(ChangeRejected, match="Resume it first"):
        e.schedules.trigger("nightly")
    assert e.schedules.resume("nightly").due_at == utc(2031, 3, 30, 3)
    e.run()
    assert published(e) == [] and days_of_runs(e, 1) == [(30, 12)]


@pytest.mark.every_database
@pytest.mark.parametrize("when", [{"cron": "@daily"}, {"delay": 86_400}])
def test_of_two_moves_at_once_neither_is_lost_unseen(e, when, monkeypatch):
    e.schedule(signature("a"), key="a", **when)

    def move(**conditions):
        return e.schedules.reschedule("a", by=3600, **conditions)

    if e.engine.dialect.name == "sqlite":
        move()  # Its writers take turns.
    else:
        before_the_next(monkeypatch, TaskRows, "lock_keyed", move)
    moved = move()
    assert (moved.due_at, moved.version) == (utc(2031, 3, 23, 2), 3)
    e.schedule(signature("a", ["other"]), key="a", **when)
    with pytest.raises(ChangeRejected, match="version 4, not 3"):
        move(expected_version=3)
