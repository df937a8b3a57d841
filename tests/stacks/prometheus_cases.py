"""A real Prometheus scrapes real consoles, and runs the shipped rules and dashboard queries."""

import json
import threading
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta
from urllib.parse import urlencode
from urllib.request import ProxyHandler, build_opener

from celery import Celery, Signature
from werkzeug.serving import make_server

from celery_sagas.console import create_console
from celery_sagas.monitor import Monitor, create_monitor_console
from chaos.server import HOST, Server
from tests.contrib.test_dashboard import ALERTS, panel_queries, rules
from tests.contrib.watched_app import Pay, Payment
from tests.stacks.installing import conda_programs
from tests.support import wait_until
from tests.support.driven import Driven


def get_json(url):
    with build_opener(ProxyHandler({})).open(url, timeout=30) as response:
        return json.load(response)


class Prometheus(Server):
    def __init__(self, targets):
        super().__init__()
        self._targets, self._account = targets, None

    def query(self, expression):
        found = get_json(
            f"http://{HOST}:{self.port}/api/v1/query?{urlencode({'query': expression})}"
        )
        return [each["metric"] for each in found["data"]["result"]]

    def _prepare(self, stack):
        config = {
            "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
            "rule_files": [str(ALERTS)],
            "scrape_configs": [
                {"job_name": "celery-sagas", "static_configs": [{"targets": self._targets}]}
            ],
        }
        (self.folder / "prometheus.yml").write_text(json.dumps(config))

    def _command(self):
        program = conda_programs("prometheus") / "prometheus"
        return [str(program), f"--web.listen-address={HOST}:{self.port}"]

    def _answers(self):
        with suppress(OSError):
            return bool(self.query("up"))


@contextmanager
def serving(pages):
    server = make_server(HOST, 0, pages)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    try:
        yield f"{HOST}:{server.port}"
    finally:
        server.shutdown()


def test_each_alert_is_raised_by_its_trouble_alone_and_each_panel_has_data(new_database):
    well, sick, unmigrated = (
        Driven(new_database("sqlite"), Payment, endpoint=name, retry_delays=[])
        for name in ("well", "sick", "unmigrated")
    )
    for endpoint in well, sick:
        endpoint.migrate()
        endpoint.run(Pay(order="fine"))
    sick.run(Pay(order="doomed", fails=99))
    sick.batch(Pay(order="late"))
    sick.send(Pay(order="waiting"))
    sick.enqueue(Signature("unsent"))
    sick.now += timedelta(hours=1)
    stopped = Monitor(Celery(broker="memory://", set_as_current=False), new_database("sqlite"))
    stopped.store.migrate()
    pages = [create_console(each.sagas, auth=False) for each in (well, sick, unmigrated)]

    with ExitStack() as stack:
        targets = [
            stack.enter_context(serving(p))
            for p in (*pages, create_monitor_console(stopped, auth=False))
        ]
        prometheus = stack.enter_context(Prometheus(targets))
        wait_until(lambda: len(prometheus.query("up")) == 4, "each target to be scraped")
        wait_until(lambda: len(prometheus.query("ALERTS")) >= len(rules()), "the alerts")

        raised = [
            (a["alertname"], a.get("endpoint") or a["instance"]) for a in prometheus.query("ALERTS")
        ]
        others = {"SagasMetricsDown": targets[2], "SagasMonitorUnwell": targets[3]}
        assert sorted(raised) == sorted(
            (r["alert"], others.get(r["alert"], "sick")) for r in rules()
        )
        for query in panel_queries():
            series = prometheus.query(query.replace("$endpoint", ".*"))
            assert sorted(each["endpoint"] for each in series) == ["sick", "well"], query
