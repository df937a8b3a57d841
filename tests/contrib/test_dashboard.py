"""The shipped dashboard and alert rules. tests/stacks/prometheus_cases.py runs their queries."""

import json
import re

import yaml
from celery import Celery

from celery_sagas.console import create_console
from celery_sagas.monitor import Monitor, create_monitor_console
from tests.support.site import ROOT

ALERTS = ROOT / "docs" / "monitoring" / "alerts.yml"
DASHBOARD = ALERTS.with_name("dashboard.json")


def rules():
    return [rule for each in yaml.safe_load(ALERTS.read_text())["groups"] for rule in each["rules"]]


def panel_queries():
    panels = json.loads(DASHBOARD.read_text())["panels"]
    return [target["expr"] for panel in panels for target in panel["targets"]]


def test_every_query_names_a_metric_and_labels_that_are_served(deploy, new_database):
    site = deploy("tests.contrib.watched_app", new_database("sqlite"), "memory://")
    monitor = Monitor(Celery(broker="memory://", set_as_current=False), new_database("sqlite"))
    monitor.store.migrate()
    pages = create_console(site.sagas, auth=False), create_monitor_console(monitor, auth=False)
    text = "".join(each.test_client().get("/metrics").text for each in pages)
    monitor.stop()
    served = {"up": "job", **dict(re.findall(r"(?m)^(\w+)(?:\{(\w+)=)?", text))}

    queries = [*panel_queries(), *(rule["expr"] for rule in rules())]
    assert len(queries) > 10
    for query in queries:
        [metric] = re.findall(r"\b(?:celery_sagas_\w+|up)\b", query)
        labels = re.findall(r"(?:by \(|\{)(\w+)", query)
        assert set(labels) <= {served[metric]}, query


def test_the_manual_lists_each_alert():
    page = (ROOT / "docs" / "monitoring.md").read_text(encoding="utf-8")
    assert re.findall(r"(?m)^\| `(Sagas\w+)`", page) == [rule["alert"] for rule in rules()]
