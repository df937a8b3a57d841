"""Settings that are meant for the app's tasks reach ours only as docs/celery-settings.md says."""

import re
from unittest.mock import ANY

import kombu
import pytest
from celery import Celery, Task
from celery.app.defaults import DEFAULTS

from celery_sagas import Client, Sagas
from celery_sagas.broker.signatures import callback_options
from tests.broker.app import Ask, Asker, Count, Hang
from tests.support.site import ROOT
from tests.tasks.work import Journal

APP = "tests.broker.app"
WAKE = "celery_sagas.wake"
STORING = ["celery_sagas.receive", "celery_sagas.succeeded", "celery_sagas.failed"]


def test_each_of_celerys_settings_is_either_honoured_or_ignored():
    page = (ROOT / "docs" / "celery-settings.md").read_text(encoding="utf-8")
    honoured, ignored = (
        set(re.findall(r"`(\w+)`", part)) for part in re.split("(?m)^## ", page)[1:]
    )
    settings = {name for name in DEFAULTS if name.startswith(("task_", "worker_", "result_"))}

    assert settings - (honoured ^ ignored) == set()


def tasks_under(**settings):
    app = Celery("shop", set_as_current=False)
    app.conf.update(settings)
    Sagas(app)
    return app.tasks


# For each option of a task that Celery fills in from a setting: ours for the wake-up and the rest.
FIXED = {
    "rate_limit": (0, 0),
    "acks_late": (False, True),
    # These four mean nothing to a task that is acknowledged first.
    "acks_on_failure_or_timeout": (ANY, False),
    "acks_on_failure": (ANY, False),
    "acks_on_timeout": (ANY, False),
    "reject_on_worker_lost": (ANY, True),
    "retry_on_worker_lost": (False, False),
    "ignore_result": (True, True),
    "track_started": (False, False),
    "store_eager_result": (False, False),
    "store_errors_even_if_ignored": (False, False),
}
FOLLOWED = {"serializer", "priority", "time_limit", "soft_time_limit"}


@pytest.mark.parametrize(
    ("option", "setting"), [each for each in Task.from_config if each[0] not in FOLLOWED]
)
def test_neither_a_setting_nor_an_annotation_changes_a_fixed_option(option, setting):
    tasks = tasks_under(**{setting: "1/h"}, task_annotations={"*": {option: "1/h"}})
    wake, storing = FIXED[option]

    assert [getattr(tasks[name], option) for name in (WAKE, *STORING)] == [wake, *[storing] * 3]


def test_our_tasks_send_no_events():
    tasks = tasks_under(worker_send_task_events=True, task_annotations={"*": {"send_events": True}})

    assert [name for name in (WAKE, *STORING) if tasks[name].send_events] == []


def test_an_annotation_gives_only_the_wake_up_a_time_limit():
    tasks = tasks_under(task_annotations={"*": {"time_limit": 7}})

    assert [tasks[name].time_limit for name in (WAKE, *STORING)] == [7, None, None, None]


def test_the_wake_up_has_celerys_time_limits(deploy, sqlite_url, any_broker_url):
    site = deploy(APP, sqlite_url, any_broker_url, task_soft_time_limit=0.5, task_time_limit=30)
    worker = site.worker(concurrency=1)

    site.sagas.send(Hang())

    worker.wait_for_log(f"Soft time limit (0.5s) exceeded for {WAKE}")


def test_sagas_work_under_settings_that_would_stop_any_other_task(
    deploy, sqlite_url, broker_url, tmp_path
):
    (results := tmp_path / "results").mkdir()
    site = deploy(
        APP,
        sqlite_url,
        broker_url,
        has_base_class=True,
        task_annotations={name: {"rate_limit": "1/h", "expires": -1} for name in (WAKE, *STORING)},
        task_default_rate_limit="1/h",
        task_routes={"celery_sagas.*": {"queue": "{endpoint}.reports"}},
        task_protocol=1,
        task_compression="gzip",
        task_default_priority=5,
        task_queue_max_priority=9,
        task_acks_late=True,
        task_track_started=True,
        task_store_errors_even_if_ignored=True,
        result_backend=f"file://{results}",
    )
    # Before any worker has declared the queue, which RabbitMQ allows in only one shape.
    site.sagas.send(Ask(key="sent"))
    site.wait_until(lambda: take(site, site.endpoint))
    site.worker(concurrency=1)
    with Client(broker_url) as client:
        client.send(Ask(key="received"), to=site.endpoint)
        client.send(Ask(key="failing", error="Locked"), to=site.endpoint)

    states = [outcome_of(site, key) for key in ("sent", "received", "failing")]

    assert [state.outcome[:6] for state in states] == ["yes", "yes", "Locked"]
    assert {state.tenant for state in states} == {"acme"}
    assert list(results.iterdir()) == []


def test_sagas_work_in_spawned_processes_with_no_prefetch(deploy, sqlite_url, redis_url):
    settings = {"worker_pool_start_method": "spawn", "worker_disable_prefetch": True}
    site = deploy(APP, sqlite_url, redis_url, worker_direct=True, **settings)
    worker = site.worker(concurrency=1)

    site.sagas.send(Ask(key="7"))

    assert outcome_of(site, "7").outcome == "yes"
    assert f"Task {WAKE}" not in worker.logs()


def outcome_of(site, key):
    site.wait_until(lambda: getattr(site.sagas.state(Asker, key), "outcome", None))
    return site.sagas.state(Asker, key)


def take(site, queue):
    with site.app.connection_for_read() as connection:
        try:
            return connection.default_channel.basic_get(queue, no_ack=True)
        except connection.channel_errors:
            return None


@pytest.mark.parametrize(
    ("accepted", "content_type"),
    [(["json"], "application/json"), (["pickle"], "application/x-python-serialize")],
)
def test_a_wake_up_is_one_that_the_apps_workers_accept(
    deploy, sqlite_url, rabbitmq_url, accepted, content_type
):
    settings = {"task_serializer": "pickle", "accept_content": accepted, "task_default_priority": 5}
    site = deploy(APP, sqlite_url, rabbitmq_url, **settings)

    site.sagas.send(Hang())

    message = site.wait_until(lambda: take(site, site.endpoint))
    assert message.content_type == content_type
    assert (message.properties["priority"], message.properties["delivery_mode"]) == (5, 1)


def test_an_outcome_is_persistent_json_whatever_the_defaults(deploy, sqlite_url, rabbitmq_url):
    site = deploy(
        APP, sqlite_url, rabbitmq_url, task_serializer="pickle", task_default_delivery_mode=1
    )
    with site.app.connection_for_write() as connection:
        kombu.Queue(site.endpoint)(connection.default_channel).declare()

    site.app.signature("celery_sagas.succeeded").apply_async(**callback_options(site.endpoint))

    message = site.wait_until(lambda: take(site, site.endpoint))
    assert (message.content_type, message.properties["delivery_mode"]) == ("application/json", 2)


def test_a_redelivered_message_is_not_taken_for_a_task_with_the_same_id(
    deploy, sqlite_url, rabbitmq_url, tmp_path
):
    settings = {"worker_deduplicate_successful_tasks": True, "result_backend": f"file://{tmp_path}"}
    site = deploy(APP, sqlite_url, rabbitmq_url, **settings)
    site.app.backend.mark_as_done("order-7", None)
    with Client(rabbitmq_url) as client:
        client.send(Ask(key="7"), to=site.endpoint, message_id="order-7")
    with site.app.connection_for_read() as connection:
        connection.default_channel.basic_get(site.endpoint)  # Never acknowledged.

    site.worker(pool="solo")

    assert outcome_of(site, "7").outcome == "yes"


def test_a_process_that_runs_one_task_is_used_only_for_work(
    deploy, sqlite_url, any_broker_url, tmp_path
):
    """With no poll to fall back on, each process must also send its wake-up before it exits."""
    site = deploy(APP, sqlite_url, any_broker_url, journal=str(tmp_path), sagas_poll_interval=600)
    worker = site.worker(concurrency=4, args=["--max-tasks-per-child=1", "--loglevel=DEBUG"])

    site.app.send_task("answer")
    worker.wait_for_log("s: 'yes'")
    # Only the one that a worker sends as it starts.
    assert len(re.findall(rf"{WAKE}\S+ received", worker.logs())) <= 1

    site.sagas.send(Count(left=1))

    assert site.wait_until(lambda: Journal(tmp_path).entries("count:0"))
