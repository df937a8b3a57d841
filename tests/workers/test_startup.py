import os
import subprocess
import sys

import pytest
import sqlalchemy as sa

from tests.support.site import ROOT
from tests.workers.billing import Invoice
from tests.workers.sites import BILLING


def test_a_worker_on_an_unmigrated_database_stops_and_names_the_command(
    deploy, sqlite_url, any_broker_url
):
    site = deploy(BILLING, sqlite_url, any_broker_url, migrate=False)

    worker = site.worker(wait=False)

    assert worker.process.wait_for_exit() != 0
    assert "sagas migrate" in worker.logs()
    assert " ready." not in worker.logs()
    assert sa.inspect(site.engine).get_table_names() == []


@pytest.mark.parametrize(
    ("settings", "advice"),
    [
        ({"sagas_batchsize": 10}, 'Did you mean "sagas_batch_size"?'),
        ({"sagas_poll_interval": "often"}, "sagas_poll_interval cannot be 'often'"),
    ],
)
def test_a_wrong_setting_stops_the_worker(deploy, sqlite_url, any_broker_url, settings, advice):
    worker = deploy(BILLING, sqlite_url, any_broker_url).worker(settings=settings, wait=False)

    assert worker.process.wait_for_exit() != 0
    assert advice in worker.logs()
    assert " ready." not in worker.logs()


# Start-up takes far longer than migrating, so both commands wait here until both have loaded.
MIGRATE_ON_CUE = """
import alembic.command, tests.support.app
from celery.bin.celery import celery
print("loaded", flush=True)
input()
celery(["-A", "tests.support.app:app", "sagas", "migrate"])
"""


@pytest.mark.every_database
def test_two_migrate_commands_at_once_both_succeed(deploy, database_url, any_broker_url):
    site = deploy(BILLING, database_url, any_broker_url, migrate=False)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    options = {"env": {**os.environ, **site.env()}, "cwd": ROOT, "text": True, **pipes}
    command = [sys.executable, "-c", MIGRATE_ON_CUE]

    with subprocess.Popen(command, **options) as one, subprocess.Popen(command, **options) as two:
        assert [one.stdout.readline(), two.stdout.readline()] == ["loaded\n"] * 2
        for process in (one, two):
            print(file=process.stdin, flush=True)
        output = [process.communicate(timeout=120)[0] for process in (one, two)]

    assert [one.returncode, two.returncode] == [0, 0], output
    assert len(site.sql("SELECT * FROM celery_sagas_version")) == 1
    assert site.sagas.state(Invoice, "A-1") is None
