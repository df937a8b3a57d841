"""What enqueue and schedule put on a real broker."""

import socket
from datetime import datetime, timedelta, timezone
from decimal import Decimal
from uuid import uuid4

import pytest
from celery import Signature, chain, chord, group
from kombu import Connection
from kombu.common import Broadcast
from sqlalchemy.orm import Session

from celery_sagas import InvalidArgument
from celery_sagas.engine import crash
from celery_sagas.tasks import publishing
from tests.support.servers import server_url

DAY = 86_400


@pytest.fixture
def start(deploy, sqlite_url, any_broker_url):
    def start(broker_url=any_broker_url, database_url=sqlite_url, **settings):
        site = deploy(
            "tests.tasks.app", database_url, broker_url, sagas_retry_delays=[], **settings
        )
        site.add = site.app.tasks["add"]
        return site

    return start


def published(site, queue=None):
    """Publish what is due, and take what then is in the queue."""
    publishing.publish_due(site.sagas._parts.runtime)
    with Connection(site.broker_url) as connection:
        inbox = site.app.amqp.queues[queue or f"{site.endpoint}.tasks"](connection.default_channel)
        inbox.declare()
        return list(iter(lambda: inbox.get(no_ack=True), None))


def waits(site):
    """Whole hours until each outbox row is due."""
    now = datetime.now(timezone.utc)
    return [round((each.due_at - now) / timedelta(hours=1)) for each in site.sagas.schedules.list()]


def test_routes_options_and_argument_types_are_kept(start, broker_url, new_endpoint):
    routed, named = new_endpoint(broker_url), new_endpoint(broker_url)
    site = start(broker_url, task_routes={"add": {"queue": routed}})
    arguments = [Decimal("1.10"), {"id": uuid4(), "at": datetime.now(timezone.utc), "raw": b"\xff"}]
    options = {"priority": 3, "time_limit": 30, "expires": 600, "headers": {"tenant": "acme"}}

    task_id = site.sagas.enqueue(site.add.s(*arguments).set(**options))
    site.sagas.enqueue(site.add.s(1, 2).set(queue=named, task_id="mine"))

    (message,) = published(site, routed)
    assert message.payload[0] == arguments
    assert (message.headers["id"], message.headers["tenant"]) == (task_id, "acme")
    assert (message.properties["priority"], message.headers["timelimit"]) == (3, [30, None])
    assert message.headers["expires"] is not None
    assert [each.headers["id"] for each in published(site, named)] == ["mine"]


SHAPES = {
    "task": lambda add: add.s(1, 2),
    "chain": lambda add: add.s(1, 2) | add.s(3) | add.s(4),
    "group": lambda add: group(add.s(1, 2), add.s(3, 4) | add.s(5)),
    "chord": lambda add: chord([add.s(1, 2), add.s(3, 4)], add.si(5, 6)),
    "chain from a group": lambda add: chain(
        group(add.s(1, 2), add.s(3, 4)), add.si(5, 6), add.s(7)
    ),
    "starmap": lambda add: add.starmap([(1, 2), (3, 4)]),
    "chunks": lambda add: add.chunks([(1, 2), (3, 4)], 1),
}


def ids_in(message):
    embedded = message.payload[2]
    later = [*(embedded["chain"] or []), *filter(None, [embedded["chord"]])]
    return message.headers["id"], [step["options"].get("task_id") for step in later]


@pytest.mark.parametrize("shape", SHAPES)
def test_a_repeated_publish_has_the_same_ids(start, redis_url, monkeypatch, shape):
    site = start(redis_url, result_backend=redis_url, result_expires=600)
    site.sagas.enqueue(SHAPES[shape](site.add))

    def die(point, rows):
        if point == "published":
            raise SystemExit

    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(publishing, "_LEASE", timedelta(0))
        patch.setattr(crash, "hook", die)
        publishing.publish_due(site.sagas._parts.runtime)

    seen = [ids_in(message) for message in published(site)]
    half = len(seen) // 2
    assert half > 0
    assert seen[:half] == seen[half:]


@pytest.mark.parametrize("shape", SHAPES)
def test_a_task_that_the_broker_does_not_confirm_stays_in_the_outbox(start, rabbitmq_url, shape):
    site = start(rabbitmq_url, result_backend=server_url("redis"), result_expires=600)
    full = {"x-max-length": 0, "x-overflow": "reject-publish"}
    site.app.amqp.queues[f"{site.endpoint}.tasks"].queue_arguments = full
    site.sagas.enqueue(SHAPES[shape](site.add))

    assert published(site) == []
    assert site.sql("select refusals from celery_sagas_tasks WHERE available_at IS NOT NULL") == [
        (0,)
    ]


@pytest.mark.parametrize("shape", SHAPES)
def test_enqueue_does_not_need_the_result_backend(start, shape):
    with socket.socket() as refusing:
        refusing.bind(("127.0.0.1", 0))
        site = start(result_backend=f"redis://127.0.0.1:{refusing.getsockname()[1]}")
        site.sagas.enqueue(SHAPES[shape](site.add))
    assert site.sql("select refusals from celery_sagas_tasks WHERE available_at IS NOT NULL") == [
        (0,)
    ]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"exchange": "amq.topic", "routing_key": "nobody.binds.this"}, "NO_ROUTE"),
        ({"headers": {"huge": "x" * 200_000}}, "FRAME_ERROR"),
    ],
)
def test_a_task_that_the_broker_refuses_is_parked(start, rabbitmq_url, options, words):
    site = start(rabbitmq_url)
    task_id = site.sagas.enqueue(site.add.s(1, 2).set(**options))
    site.sagas.enqueue(site.add.s(3, 4))

    assert [message.payload[0] for message in published(site)] == [[3, 4]]
    assert published(site) == []
    assert words in site.sagas.failed.get(task_id).error


def test_a_broadcast_needs_no_listener(start, rabbitmq_url):
    site = start(rabbitmq_url)
    site.app.amqp.queues.add(Broadcast(f"{site.endpoint}.errors"))
    with Connection(rabbitmq_url) as connection:
        connection.default_channel.exchange_declare(f"{site.endpoint}.errors", "fanout")
    site.sagas.enqueue(site.add.s(1, 2).set(queue=f"{site.endpoint}.errors"))

    publishing.publish_due(site.sagas._parts.runtime)

    assert waits(site) == []


def test_long_countdowns_wait_in_the_database(start):
    site = start()
    add, in_a_week = site.add, datetime.now(timezone.utc) + timedelta(days=7)
    site.sagas.enqueue(add.s(1, 2).set(countdown=2 * DAY))
    site.sagas.enqueue(add.s(1, 2).set(countdown=3 * DAY) | add.s(3))
    site.sagas.enqueue(group(add.s(1, 2), add.s(3, 4)).set(countdown=4 * DAY))
    site.sagas.enqueue(add.s(1, 2).set(eta=in_a_week))

    assert published(site) == []
    assert waits(site) == [48, 72, 96, 168]


def test_a_countdown_is_not_waited_for_a_second_time(start):
    site = start()
    site.sagas.enqueue(site.add.s(1, 2).set(countdown=0.05))
    (message,) = site.wait_until(lambda: published(site))
    assert message.headers["eta"] is None


def test_only_the_outermost_countdown_counts_and_an_expiry_counts_from_the_call(start):
    site = start()
    task = site.add.s(1, 2).set(countdown=DAY, expires=600)
    site.sagas.enqueue(group(task, task | site.add.s(3)).set(countdown=0.05))
    latest = datetime.now(timezone.utc) + timedelta(seconds=600)

    messages = site.wait_until(lambda: published(site))
    assert [message.headers["eta"] for message in messages] == [None, None]
    assert all(datetime.fromisoformat(each.headers["expires"]) <= latest for each in messages)


def test_a_task_that_enqueues_is_the_parent(start):
    site = start(task_inherit_parent_priority=True)

    @site.app.task(shared=False)
    def parent():
        site.sagas.enqueue(site.add.s(1, 2) | site.add.s(3))

    parent.apply(task_id="parent", priority=3)
    (message,) = published(site)
    assert (message.headers["parent_id"], message.headers["root_id"]) == ("parent", "parent")
    assert message.properties["priority"] == 3


@pytest.mark.every_database
def test_scheduling_a_pending_key_moves_it(start, database_url):
    site = start(database_url=database_url)
    for days, key in [(1, "a"), (5, "a"), (2, "A"), (3, "gone")]:
        site.sagas.schedule(site.add.s(1, 2), delay=timedelta(days=days), key=key)

    assert [site.sagas.unschedule("gone"), site.sagas.unschedule("gone")] == [True, False]
    assert waits(site) == [48, 120]


@pytest.mark.every_database
def test_tasks_follow_the_callers_transaction(start, database_url):
    site = start(database_url=database_url)
    site.sagas.schedule(site.add.s(1, 2), delay=DAY, key="kept")
    with Session(site.engine) as session:
        site.sagas.enqueue(site.add.s(0, 0), session=session)
        assert site.sagas.unschedule("kept", session=session)
        session.rollback()
        site.sagas.enqueue(site.add.s(3, 4), session=session)
        session.commit()

    assert [message.payload[0] for message in published(site)] == [[3, 4]]
    assert waits(site) == [24]


def test_a_passed_header_cannot_replace_one_of_celerys(start):
    site = start()
    site.sagas._parts.registry.header_stamps.append(
        lambda headers: headers.update(id="7", tenant="a")
    )
    task_id = site.sagas.enqueue(chain(site.add.s(1, 2), site.add.s(3)).set(headers={"own": "b"}))
    (message,) = published(site)
    assert (message.headers["tenant"], message.headers["own"]) == ("a", "b")
    assert "7" not in (message.headers["id"], task_id)


class OwnWay(Signature):
    def apply_async(self, *args, **options):
        return super().apply_async(*args, priority=9, **options)


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda add: add, "A Celery signature is needed"),
        (lambda add: add.s({1, 2}, 3), "add cannot be stored as JSON.*set"),
        (lambda add: add.s({"__type__": "os.system", "__value__": 1}, 3), "cannot be stored"),
        (lambda add: add.s(1), "add cannot take these arguments.*'y'"),
        (lambda add: add.s(1, 2).set(queue="typo"), "unknown route.*typo"),
        (lambda add: add.s(1, 2) | add.s(3).set(queue="typo"), "unknown route.*typo"),
        (lambda add: add.s(1, 2).set(eta=datetime(2031, 1, 1)), "naive datetime"),
        (lambda add: add.s(1, 2).set(eta="tomorrow"), "not a time in ISO 8601"),
        (lambda add: add.s("x" * 2_000_000, 2), "sagas_max_bytes"),
        (lambda add: group([]), "holds no task"),
        (SHAPES["chord"], "needs a result backend"),
        (lambda add: OwnWay(add.s(1, 2)), "OwnWay has an apply_async of its own"),
        (
            lambda add: chord((add.s(n, n) | group(add.s(1), add.s(2)) for n in [1]), add.s(3)),
            "Make the header a list",
        ),
    ],
)
def test_a_bad_signature_is_refused_with_its_cause(start, make, words):
    site = start(task_create_missing_queues=False)
    with pytest.raises(InvalidArgument, match=words):
        site.sagas.enqueue(make(site.add))
    assert waits(site) == []


def test_two_due_times_are_refused(start):
    site = start()
    with pytest.raises(InvalidArgument, match="Keep one"):
        site.sagas.schedule(site.add.s(1, 2).set(countdown=5), delay=10)


def test_a_session_on_another_database_is_refused(start, new_database):
    site, other = start(), start(database_url=new_database("sqlite"))
    with Session(other.engine) as session, pytest.raises(ValueError, match="database"):
        site.sagas.enqueue(site.add.s(1, 2), session=session)
    assert waits(site) == waits(other) == []


@pytest.mark.parametrize("fault", ["an unknown compression", "a key that is no list"])
def test_what_redis_can_never_take_is_parked(start, redis_url, fault):
    site = start(redis_url)
    options = {"compression": "typo"}
    if fault == "a key that is no list":
        options = {"queue": f"{site.endpoint}.cache"}
        with Connection(redis_url) as connection:
            connection.default_channel.client.set(options["queue"], "taken")
    task_id = site.sagas.enqueue(site.add.s(1, 2).set(**options))

    assert published(site) == published(site) == []
    error = site.sagas.failed.get(task_id).error
    assert "typo" in error or "WRONGTYPE" in error
