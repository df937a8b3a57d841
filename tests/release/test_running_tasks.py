"""Tasks that the last release had under way when it was stopped finish after the upgrade."""

import json
import os
import subprocess
import sys

import pytest
import sqlalchemy as sa
from celery import chain

from celery_sagas.testing.waiting import wait_until
from tests.calls.app import Runner, runs
from tests.support.servers import DATABASES, fresh_database, server_url
from tests.support.site import ROOT, deployed

LEASE = 3
BEGIN = """
import json, sys
from celery import signature
from tests.calls.app import Run
from tests.support.app import app
from celery_sagas.endpoint import sagas_of

sagas, given = sagas_of(app), json.loads(sys.argv[1])
sagas.migrate()
for key, (task, options) in given["calls"].items():
    sagas.send(Run(key=key, tasks=[task], options=options))
sagas.schedule(signature(given["later"]), delay=3600, key="later")
sagas.schedule(signature(given["nightly"]), cron="0 3 * * *", key="nightly")
sagas.close()
"""


@pytest.mark.parametrize("database", DATABASES)
def test_queued_running_and_retrying_calls_finish_after_the_upgrade(
    database, format_2_tree, tmp_path
):
    settings = {"folder": str(tmp_path), "sagas_call_lease": LEASE}
    settings["sagas_limits"] = {"one": {"concurrency": 1}}
    with (
        fresh_database(database, tmp_path) as url,
        deployed("tests.calls.app", url, server_url("redis"), migrate=False, **settings) as site,
    ):
        idle = f"{site.endpoint}.idle"

        def work(label, **options):
            return site.app.signature("work", kwargs={"label": label, **options})

        def counts(*labels):
            return [len(runs(tmp_path, label)) for label in labels]

        calls = {
            "running": (work("running", stuck=1), {}),
            "retrying": (work("retrying", retries=1, seconds=20), {}),
            "queued": (work("queued").set(queue=idle), {}),
            "chain": (chain(work("first"), work("second", stuck=1), work("third")), {}),
            "placed": (work("placed").set(queue=idle), {"limit": "one"}),
            "waiting": (work("waiting").set(queue=idle), {"limit": "one"}),
            "delayed": (work("delayed").set(countdown=25), {}),
            "finished": (work("finished"), {}),
        }
        given = {"calls": calls, "later": work("later"), "nightly": work("nightly")}
        old = {"PYTHONPATH": str(format_2_tree)}
        begin = [sys.executable, "-c", BEGIN, json.dumps(given)]
        subprocess.run(begin, cwd=format_2_tree, env=os.environ | site.env() | old, check=True)
        worker = site.worker(pool="threads", concurrency=4, cwd=format_2_tree, env=old)
        states = (
            "SELECT status, retries FROM celery_sagas_leases WHERE status <> 'free' OR retries > 0"
        )
        under_way = [("done", 0), ("free", 1), ("running", 0), ("running", 0)]
        wait_until(
            lambda: (
                counts("running", "second", "finished") == [1, 1, 1]
                and sorted(site.sql(states)) == under_way
                and site.sql("SELECT id FROM celery_sagas_jobs WHERE status = 'finished'")
                and not site.sql("SELECT 1 FROM celery_sagas_messages")
            ),
            "the release to start its calls",
            workers=[worker],
        )
        worker.process.kill()

        site.sagas.migrate()
        tables = set(sa.inspect(site.engine).get_table_names())
        assert (
            not {f"celery_sagas_{name}" for name in ("outbox", "jobs", "leases", "schedules")}
            & tables
        )
        owners = site.sql("SELECT saga_key FROM celery_sagas_tasks WHERE call_id IS NOT NULL")
        assert {key for (key,) in owners} >= calls.keys() - {"finished"}
        assert {each.key for each in site.sagas.schedules.list()} == {"later", "nightly"}
        site.sagas.schedules.trigger("later"), site.sagas.schedules.trigger("nightly")
        site.worker(cwd=ROOT, queues=[site.endpoint, f"{site.endpoint}.tasks", idle])

        told = {key: [[key]] for key in calls} | {"chain": [[[["first"], "second"], "third"]]}
        site.wait_until(lambda: {key: site.sagas.state(Runner, key).told for key in calls} == told)
        site.wait_until(lambda: not site.sagas.calls.list())
        assert counts("running", "retrying", "second") == [2, 2, 2]
        once = (
            "queued",
            "first",
            "third",
            "placed",
            "waiting",
            "delayed",
            "finished",
            "later",
            "nightly",
        )
        assert counts(*once) == [1] * len(once)
        assert site.sagas.failed.list() == []
