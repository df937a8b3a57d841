import json
import uuid
from contextlib import ExitStack

import pytest
from celery import Celery, signals

from celery_sagas.testing.workers import LocalWorker
from tests.support.brokers import fresh_endpoint, isolated_settings
from tests.support.servers import fresh_database, server_url
from tests.support.site import ROOT, deployed
from tests.tasks.app import Call, Job
from tests.tasks.stamping import (
    Stamping,
    StampingApp,
    make_app,
    stamped,
    tenant,
)
from tests.tasks.work import Journal


@pytest.fixture(scope="module", params=["postgresql-redis", "mysql-rabbitmq"])
def shop(request, tmp_path_factory):
    """A saga worker with no result backend, and two workers that only run tasks.

    On RabbitMQ the endpoint's queue is a quorum queue, which the other two do not know.
    """
    database, broker = request.param.split("-")
    folder, url = str(tmp_path_factory.mktemp("journal")), server_url(broker)
    with ExitStack() as stack:
        queues = {
            name: stack.enter_context(fresh_endpoint(url)) for name in ("no database", "stranger")
        }
        site = stack.enter_context(
            deployed(
                "tests.tasks.app",
                stack.enter_context(fresh_database(database)),
                url,
                journal=folder,
                endpoint_is_quorum=broker == "rabbitmq",
                sagas_retry_delays=[],
                sagas_max_bytes=20_000,
                sagas_propagate_headers=["tenant"],
            )
        )
        apart = {"sagas_database_url": None, "endpoint_is_quorum": False}
        workers = {
            "saga": site.worker(pool="threads", concurrency=6, wait=False).process,
            "no database": site.worker(
                concurrency=1, queues=[queues["no database"]], settings=apart, wait=False
            ).process,
            "stranger": stack.enter_context(_stranger(url, queues["stranger"], folder)),
        }
        for worker in workers.values():
            worker.wait_ready()
        site.journal, site.worker_named = Journal(folder), workers
        site.queues = {"saga": f"{site.endpoint}.tasks", **queues}
        yield site


def _stranger(url, queue, folder):
    settings = {**isolated_settings(url, queue), "task_default_queue": queue, "journal": folder}
    env = {"STRANGER_SETTINGS": json.dumps(settings)}
    return LocalWorker("tests.tasks.stranger:app", pool="solo", env=env, cwd=ROOT)


class Driver:
    """One saga instance, and its own part of the journal."""

    def __init__(self, site):
        self.site, self.sagas, self.key = site, site.sagas, uuid.uuid4().hex

    def work(self, label, *given, **options):
        for gate in {"waits_for", "fails_until"} & options.keys():
            options[gate] = self.key + options[gate]
        return self.site.app.signature("work", given, {"label": f"{self.key}:{label}", **options})

    def call(self, task, headers=None, **options):
        self.sagas.send(Call(job=self.key, task=task, options=options), headers=headers)

    def open(self, gate):
        self.site.journal.open(self.key + gate)

    def state(self):
        return self.sagas.state(Job, self.key)

    def wait_for(self, field, count=1):
        def enough():
            found = getattr(self.state(), field, [])
            return len(found) >= count and found

        return self.site.wait_until(enough, f"{count} {field}")

    def ran(self):
        return self.site.journal.labels(f"{self.key}:")

    def wait_for_run(self, label):
        prefix = f"{self.key}:{label}"
        return self.site.wait_until(lambda: self.site.journal.entries(prefix), label)[-1]

    def parked(self):
        return [entry for entry in self.sagas.failed.list() if entry.key == self.key]

    def wait_for_parked(self):
        (entry,) = self.site.wait_until(self.parked, "an entry in the failed list")
        return entry

    def wait_for_status(self, status):
        query = "select status from celery_sagas_sagas s where s.key = :key"
        self.site.wait_until(lambda: self.site.sql(query, key=self.key) == [(status,)], status)


@pytest.fixture
def job(shop):
    return Driver(shop)


@pytest.fixture
def connect():
    connected = []

    def connect(signal, receiver):
        signal.connect(receiver, weak=False)
        connected.append((signal, receiver))

    yield connect
    for signal, receiver in connected:
        signal.disconnect(receiver)


@pytest.fixture(params=["base class", "app class", "wrapped app", "signal"])
def app(request, connect):
    """Each way in which a library stamps the tenant."""
    app = make_app(
        StampingApp if request.param == "app class" else Celery,
        Stamping if request.param == "base class" else None,
    )
    if request.param == "wrapped app":
        send_task = app.send_task
        app.send_task = lambda *args, **options: send_task(*args, **stamped(options))
    if request.param == "signal":
        connect(
            signals.before_task_publish, lambda headers, **_: headers.update(tenant=tenant.get())
        )
    return app
