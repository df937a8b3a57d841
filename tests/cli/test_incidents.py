"""The real `celery` command, with real workers where the story has them."""

import os
import re
import signal
import subprocess
import sys
from datetime import datetime, timedelta, timezone

import sqlalchemy as sa

from benchmarks.console_pages import fill
from celery_sagas.operations.times import format_time
from tests.operations.billing import Charge, Invoice
from tests.operations.desk import BILLING, DUE, Desk
from tests.support.site import ROOT

BLOCKED = """SELECT 1 FROM pg_stat_activity
             WHERE datname = current_database() AND wait_event_type = 'Lock'"""


def test_other_celery_commands_do_not_pay_for_this_one():
    script = "import sys, celery.bin.celery as c; print('sagas' in c.celery.commands, *sys.modules)"
    attached, *modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert attached == "True"
    assert not {"sqlalchemy", "pydantic", "flask"} & set(modules)


def test_a_timeout_cancelled_while_all_is_down_never_fires(deploy, postgresql_url, private_redis):
    site = deploy(BILLING, postgresql_url, private_redis.url(), sagas_endpoint="billing")
    desk = Desk(site)
    desk.set_clock(datetime.now(timezone.utc) - timedelta(seconds=60))
    soon = desk.ops.now() + timedelta(seconds=1)
    cancelled, _ = (
        desk.issue("cancelled", soon),
        desk.issue("kept", soon + timedelta(seconds=1)),
    )
    site.sagas._parts.runtime.clock = None
    private_redis.kill()

    before = desk.ops.now()
    result = site.cli("timeouts", "cancel", cancelled.id, "--actor", "ana", "--reason", "waived")
    assert result.returncode == 0, result.stderr
    private_redis.start()
    worker = site.worker()
    site.wait_until(lambda: site.sagas.state(Invoice, "kept").notes, "the later one fired")
    worker.kill()

    assert site.sagas.state(Invoice, "cancelled").notes == []
    last = site.sagas.timeouts.history(cancelled.id)[-1]
    assert (last.event, last.actor, last.reason) == ("cancelled", "ana", "waived")
    assert before < last.at < desk.ops.now()


def test_a_bulk_move_killed_halfway_and_run_again_moves_each_once(deploy, postgresql_url):
    site = deploy(BILLING, postgresql_url, "memory://")
    fill(site.engine, site.endpoint, 50_000, first_due=DUE, step=timedelta(minutes=1))
    read = "SELECT id, due_at, version FROM celery_sagas_timeouts ORDER BY due_at"
    before = site.sql(read)
    window = [format_time(DUE + timedelta(minutes=minute)) for minute in (1000, 9000)]
    move = (
        "timeouts",
        "reschedule",
        "--due-after",
        window[0],
        "--due-before",
        window[1],
        "--by",
        "3d",
    )
    assert "Would move 8,000 timeouts by 3d." in Desk(site).run(*move, "--dry-run").stdout

    with site.engine.begin() as handler:
        # Holding one saga stops the command in mid-transaction, at a known place.
        handler.execute(sa.text("SELECT 1 FROM celery_sagas_sagas WHERE key = 'A-5050' FOR UPDATE"))
        environment = {**os.environ, **site.env()}
        with subprocess.Popen(site.command(*move, "--yes"), env=environment, cwd=ROOT) as command:
            try:
                site.wait_until(lambda: site.sql(BLOCKED), "the command got halfway", timeout=120)
            finally:
                command.kill()

    rerun = Desk(site).run(*move, "--yes").stdout
    assert "Moved 4,000 timeouts by 3d." in rerun
    assert set(site.sql(read)) == {
        (id, due + timedelta(days=3), 2) if 1000 <= number < 9000 else (id, due, 1)
        for number, (id, due, _) in enumerate(before)
    }


def test_status_fails_while_no_worker_works_and_a_second_takes_over(
    deploy, postgresql_url, redis_url
):
    site = deploy(BILLING, postgresql_url, redis_url)
    desk = Desk(site)
    timeout = desk.issue()
    probe = ("status", "--max-age", "1s")
    frozen = site.worker()
    # The pool too, or a child that is still on its start-up wake-up would handle the charge.
    os.killpg(frozen.process.pid, signal.SIGSTOP)
    site.sagas.send(Charge(card="good"))
    due = desk.ops.timeouts.trigger(timeout.id).due_at

    site.wait_until(lambda: len(desk.ops.status(max_age=timedelta(seconds=1)).problems) == 2)
    failing = site.cli(*probe)
    assert failing.returncode == 1
    assert (
        f"unhandled message has waited since {format_time(desk.ops.status().oldest_unhandled)}"
        in failing.stdout
    )
    assert f"timeout has been due since {format_time(due)}" in failing.stdout

    site.worker()
    site.wait_until(
        lambda: site.sagas.state(Invoice, "A-1").notes and not desk.ops.status().backlog
    )
    assert desk.run(*probe).stdout.endswith("Nothing is overdue.\n")
    frozen.kill()


def test_check_reports_a_worker_whose_clock_is_fast(deploy, postgresql_url, redis_url):
    control = {"worker_enable_remote_control": True, "control_exchange": "{endpoint}.control"}
    site = deploy(BILLING, postgresql_url, redis_url, **control)
    site.worker(args=["--include", "tests.cli.fast_clock"])

    def reported():
        return re.search(r"clock of \S+@\S+ is (10m|9m 5).* ahead", Desk(site).run("check").stdout)

    site.wait_until(reported, "the worker answered")
