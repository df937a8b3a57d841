"""A monitor, its report queue and an endpoint's satellite queue, on a real broker."""

import os
import sys

from celery import Celery
from kombu import Producer, Queue

from celery_sagas.monitor import Monitor, create_monitor_console
from tests.console.serving import running
from tests.monitor.reporting import TIMEOUT, feed, requested
from tests.support.brokers import isolated_settings


class Rig:
    def __init__(self, stack, broker_url, name, database_url, **settings):
        self.stack, self.name, self.database_url = stack, name, database_url
        self.broker_url = broker_url
        self.app = Celery(set_as_current=False)
        self.app.conf.update(isolated_settings(broker_url, name))
        self.app.conf.update(settings)
        self.channel = stack.enter_context(self.app.connection_for_write()).default_channel
        self.reports = self.declare("reports")

    def declare(self, suffix, **arguments):
        queue = Queue(f"{self.name}.{suffix}", channel=self.channel, queue_arguments=arguments)
        queue.declare()
        return queue

    def start(self):
        self.monitor = self.stack.enter_context(Monitor(self.app, self.database_url))
        self.client = create_monitor_console(self.monitor, auth=False).test_client()

    def mounted(self):
        """Pages on the same database, whose own monitor does not run."""
        idle = Monitor(self.app, self.database_url)
        self.stack.callback(idle.stop)
        return idle, create_monitor_console(idle, auth=False).test_client()

    def command(self):
        """The monitor as a process of its own."""
        command = [sys.executable, "-m", "celery", "-b", self.broker_url, "sagas", "monitor"]
        env = {**os.environ, "SAGAS_MONITOR_DATABASE_URL": self.database_url}
        served = running([*command, "--port", "0", "--queue", self.reports.name], env)
        return self.stack.enter_context(served)

    def publish(self, headers, body, **options):
        Producer(self.channel).publish(
            body,
            routing_key=self.reports.name,
            headers=headers,
            content_type="application/json",
            content_encoding="utf-8",
            **options,
        )

    def items(self, path):
        return self.client.get(f"/api/{path}").json["items"]

    def request_change(self, **body):
        feed(self.monitor.store, requested(ManagementAddress=f"{self.name}.SagaTimeouts"))
        return self.client.post(f"/api/timeouts/{TIMEOUT}/reschedule", json=body).json
