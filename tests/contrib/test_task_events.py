"""What a monitor hears. tests/stacks/flower_cases.py asks Flower itself."""

from contextlib import contextmanager, suppress

import pytest
from kombu import Connection

from tests.contrib.watched_app import Pay

WATCHED = {
    "worker_enable_remote_control": True,
    "control_exchange": "{endpoint}",
    "event_exchange": "{endpoint}.reports",
    "sagas_retry_delays": [],
}


@contextmanager
def listening(site):
    """Yields `tasks()`: by its state, each task that a monitor would list."""
    state = site.app.events.State()
    with site.app.connection_for_read() as connection:
        receiver = site.app.events.Receiver(connection, handlers={"*": state.event})

        def tasks():
            with suppress(TimeoutError):
                while True:
                    connection.drain_events(timeout=0.05)
            return sorted(
                (t.state, t.name.partition(".")[2], t.kwargs) for t in state.tasks.values()
            )

        tasks.state = state
        with receiver.consumer_context(wakeup=False) as (connection, _, _):
            # On Redis, the first read is what subscribes.
            tasks()
            yield tasks


def test_failures_show_once_a_monitor_turns_events_on(deploy, sqlite_url, broker_url):
    site = deploy("tests.contrib.watched_app", sqlite_url, broker_url, **WATCHED)
    worker = site.worker(concurrency=1)
    with listening(site) as tasks:
        site.sagas.send(Pay(order="unheard", fails=99))
        worker.wait_for_log("is in the failed list")
        site.wait_until(lambda: site.app.control.enable_events(reply=True, limit=1))

        site.sagas.send(Pay(order="fine"))
        message_id = site.sagas.send(Pay(order="doomed", fails=99))
        named = {"saga": "Payment", "key": "doomed", "message_id": message_id}
        assert site.wait_until(tasks) == [("FAILURE", "Pay", repr(named))]
        [task] = tasks.state.tasks.values()
        assert task.exception == "ZeroDivisionError: no rate for doomed"
        assert "in charge_card" in task.traceback
        assert (task.retries, task.worker.hostname.partition("@")[0]) == (2, worker.process.name)

        # The worker's main process parks this one.
        with Connection(broker_url) as connection:
            connection.Producer().publish("junk", routing_key=site.endpoint)
        site.wait_until(lambda: [name for _, name, _ in tasks()] == ["Envelope", "Pay"])


@pytest.mark.parametrize(("setting", "shown"), [("none", []), ("failed", ["Pay"])])
def test_a_setting_shows_nothing(deploy, sqlite_url, redis_url, setting, shown):
    site = deploy(
        "tests.contrib.watched_app", sqlite_url, redis_url, sagas_task_events=setting, **WATCHED
    )
    with listening(site) as tasks:
        worker = site.worker(pool="threads", args=["--task-events"])
        site.sagas.send(Pay(order="doomed", fails=99))
        worker.wait_for_log("is in the failed list")
        # Its events are out once it has stopped.
        worker.process.stop()
        site.wait_until(lambda: [name for _, name, _ in tasks()] == shown)


def test_a_setting_shows_each_handled_message(deploy, sqlite_url, redis_url):
    site = deploy(
        "tests.contrib.watched_app", sqlite_url, redis_url, sagas_task_events="all", **WATCHED
    )
    with listening(site) as tasks:
        site.sagas.send(Pay(order="late", fails=1))
        site.worker(pool="threads", args=["--task-events"])
        site.wait_until(lambda: len(tasks()) == 2)

        assert [task[:2] for task in tasks()] == [("FAILURE", "Due"), ("SUCCESS", "Pay")]
        assert all("'saga': 'Payment', 'key': 'late'" in task[2] for task in tasks())
        assert {task.result for task in tasks.state.tasks.values()} == {None, "started, requested"}
