"""One message, or one saga, cannot harm the rest."""

import sqlalchemy as sa

from tests.faults.app import Act
from tests.faults.lab import on_each_database

WAYS_TO_FAIL = [
    "kill_process",
    "recurse",
    "raise_celery_control",
    "raise_unprintable",
    "keep_unstorable_state",
    "commit_session",
    "commit_connection",
    "run_bad_sql",
    "kill_own_connection",
    "reach_another_database",
]
WAYS_ON_POSTGRESQL = ["swallow_bad_sql", "break_deferred_constraint"]
# Slow to park, and nothing in them depends on the database.
WAYS_ON_POSTGRESQL += ["segfault", "exit_process"]


def act(does, item=None, saga=None):
    return Act(item=item or does, saga=saga or item or does, does=does)


@on_each_database
def test_a_message_that_fails_in_any_way_is_parked_and_its_neighbours_commit_once(lab):
    ways = list(WAYS_TO_FAIL)
    if lab.ledger.engine.dialect.name == "postgresql":
        lab.sql("CREATE TABLE checked_at_commit (n int UNIQUE DEFERRABLE INITIALLY DEFERRED)")
        ways += WAYS_ON_POSTGRESQL
    for way in ways:
        lab.send(*lab.deposits(5))
        lab.sagas.send(act(way), message_id=way)
        lab.send(act("nothing", f"after-{way}", saga=way))
    lab.worker("--concurrency=3")

    lab.wait_until(lambda: len(lab.sagas.failed.list()) >= len(ways), "parking", timeout=150)
    lab.settle(parked=len(ways))
    assert sorted(entry.id for entry in lab.sagas.failed.list()) == sorted(ways)


def test_a_handler_that_hangs_is_parked_by_celerys_time_limit(new_lab):
    lab = new_lab(task_time_limit=1)
    lab.send(*lab.deposits(20))
    lab.sagas.send(act("wait_for_release"), message_id="hangs")
    lab.send(*lab.deposits(20))
    lab.worker()

    lab.wait_until(lab.sagas.failed.list)
    lab.settle(parked=1)
    assert [entry.id for entry in lab.sagas.failed.list()] == ["hangs"]


@on_each_database
def test_a_slow_saga_with_a_backlog_does_not_stall_the_others(lab):
    lab.worker()
    lab.send(act("wait_for_release", saga="slow"))
    lab.wait_until(lambda: lab.traps.is_set("blocked"))

    lab.send(*(act("nothing", f"behind-{n}", saga="slow") for n in range(300)))
    lab.wait_for("fired", *lab.send(*lab.deposits(100)))
    assert not [item for item in lab.items("handled") if "deposit" not in item]

    lab.traps.set("release")
    lab.settle()


@on_each_database
def test_a_saga_that_someone_else_has_locked_does_not_stall_the_others(lab):
    lab.worker()
    lab.wait_for("fired", *lab.send(*lab.deposits(1, saga="locked")))

    with lab.ledger.engine.connect() as connection:
        connection.execution_options(isolation_level="READ COMMITTED")
        connection.execute(sa.text("SELECT id FROM celery_sagas_sagas FOR UPDATE"))
        waiting, others = lab.deposits(100, saga="locked"), lab.deposits(100)
        lab.send(*(message for pair in zip(waiting, others, strict=True) for message in pair))
        lab.wait_for("fired", *others)
        assert len(lab.items("handled")) == 101

    lab.settle()
