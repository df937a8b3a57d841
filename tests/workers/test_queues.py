"""Splitting the work with `-Q`. test_pools.py has no `-Q`; test_satellite.py has a single one."""

from tests.workers.billing import noted
from tests.workers.clients import change, connect
from tests.workers.sites import from_now, issue


def consumers(client, *queues):
    return [client.channel.queue_declare(queue, passive=True).consumer_count for queue in queues]


def test_the_endpoint_the_satellite_and_tasks_can_each_have_their_own_worker(billing):
    site = billing("rabbitmq", sagas_report_timeouts=True, sagas_satellite_only=True)
    tasks = f"{site.endpoint}.tasks"
    # This one has no part in sagas, so it needs no database.
    unused = {"sagas_database_url": "sqlite://"}
    task_worker = site.worker(queues=[tasks], pool="solo", settings=unused, wait=False)
    saga_worker = site.worker(queues=[site.endpoint], pool="solo")
    assert task_worker.ready()

    site.app.send_task("shout", ["a task"])
    task_worker.wait_for_log("A TASK")
    timeout = issue(site, "A-1")
    with connect(site) as client:
        seen = client.report("SagaTimeoutRequested")
        assert consumers(client, tasks, site.endpoint) == [1, 1]
        assert saga_worker.process.stop() == 0

        site.worker(queues=[site.satellite], pool="solo")
        client.ask(seen, change(seen, from_now()), "SagaTimeoutRescheduled")
        assert consumers(client, tasks, site.endpoint, site.satellite) == [1, 0, 1]

    assert site.sagas.timeouts.get(timeout.id).version == 2
    assert noted(site, "overdue") == []
    saga_worker.restart()
    site.wait_until(lambda: noted(site, "overdue", "A-1"))
