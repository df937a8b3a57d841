import pytest

from tests.workers.billing import Paid, Stuck, noted
from tests.workers.clients import change, connect
from tests.workers.sites import from_now, issue


@pytest.mark.parametrize(
    ("pool", "broker", "database", "args"),
    [
        # Children are forked again and again, while the satellite and the dispatcher are busy.
        ("prefork", "redis", "mysql", ["--max-tasks-per-child=1"]),
        ("threads", "rabbitmq", "sqlite", []),
        ("solo", "redis", "sqlite", []),
        ("gevent", "rabbitmq", "postgresql", []),
    ],
)
def test_a_plain_worker_serves_tasks_sagas_and_the_satellite(billing, pool, broker, database, args):
    site = billing(broker, database, sagas_report_timeouts=True)
    worker = site.worker(pool=pool, args=args)

    site.app.send_task("shout", ["an ordinary task"])
    issue(site, "paid")
    site.sagas.send(Paid(number="paid"))
    issue(site, "moved")
    due = from_now(seconds=1)
    with connect(site) as client:
        seen = client.report("SagaTimeoutRequested", CorrelationPropertyValue="moved")
        client.ask(seen, change(seen, due), "SagaTimeoutRescheduled")

    [overdue] = site.wait_until(lambda: noted(site, "overdue"))
    assert overdue.subject == "moved"
    assert overdue.at >= due.timestamp()
    site.wait_until(lambda: noted(site, "paid", "paid"))
    worker.wait_for_log("AN ORDINARY TASK")
    assert "Traceback" not in worker.logs()

    site.sagas.send(Stuck())
    [entry] = site.wait_until(site.sagas.failed.list)
    assert "time limit of 0.3 s" in entry.error
    assert worker.process.stop() == 0
    assert "Task shout" in worker.logs() and "Task celery_sagas.wake" not in worker.logs()
