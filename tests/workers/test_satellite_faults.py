import signal

import pytest

from tests.support.servers import BROKERS
from tests.workers import saboteur
from tests.workers.billing import noted
from tests.workers.clients import JSON_BODY, change, connect, operation
from tests.workers.sites import from_now, issue


def sabotaged_worker(site, fault):
    options = {"queues": [site.satellite], "pool": "solo", "args": saboteur.ARGS}
    return site.worker(env={"FAULT": fault}, **options)


@pytest.mark.parametrize("broker", BROKERS)
def test_a_kill_between_commit_and_dispatch_loses_neither_report_nor_timeout(billing, broker):
    # Redis gives back what a dead worker held only after its visibility timeout.
    options = {"visibility_timeout": 1} if broker == "redis" else {}
    site = billing(broker, sagas_report_timeouts=True, broker_transport_options=options)
    doomed = sabotaged_worker(site, "kill_before_dispatch")
    timeout, due = issue(site, "A-1"), from_now(seconds=2)
    with connect(site) as client:
        seen = client.report("SagaTimeoutRequested")
        request = change(seen, due) | JSON_BODY
        client.publish(seen["ManagementAddress"], request, b'{"note": "stay"}')

        assert doomed.process.wait_for_exit() == -signal.SIGKILL
        assert site.sagas.timeouts.get(timeout.id).version == 2
        assert client.reports(OperationId=operation(request)) == []

        successor = sabotaged_worker(site, "log_acknowledgements")

        successor.wait_for_log("acknowledging a request")  # The broker has redelivered it.
        moved = client.report("SagaTimeoutRescheduled", OperationId=operation(request))
        assert client.report("SagaTimeoutTriggered")["TriggerId"] == moved["TriggerId"]
        site.wait_until(
            lambda: not site.sql("SELECT 1 FROM celery_sagas_tasks WHERE available_at IS NOT NULL")
        )
        assert client.reports(OperationId=operation(request)) == [moved]
    [overdue] = noted(site, "overdue")
    assert overdue.text == "stay"
    assert overdue.at >= due.timestamp()
    assert site.sagas.failed.list() == []


@pytest.mark.parametrize("broker", BROKERS)
def test_the_satellite_survives_errors_and_the_loss_of_its_queue(billing, broker):
    site = billing(broker, "sqlite", sagas_report_timeouts=True)
    worker = sabotaged_worker(site, "raise_on_receipt")
    issue(site, "A-1")
    with connect(site) as client:
        seen = client.report("SagaTimeoutRequested")

        moved = client.ask(seen, change(seen, from_now(days=45)), "SagaTimeoutRescheduled")
        assert "sabotage" in worker.logs()

        client.channel.queue_delete(site.satellite)
        cancel = change(moved)

        def cancelled():  # Until the queue is back, RabbitMQ drops what is sent to it.
            client.publish(site.satellite, cancel)
            return client.reports("SagaTimeoutCanceled")

        site.wait_until(cancelled, interval=0.5)
    assert site.sagas.failed.list() == []
