"""A short run of `make chaos` on each configuration."""

from chaos import campaign, documents, faults, mischief
from chaos.ledger import Ledger
from chaos.load import Mix
from chaos.servers import MariaDB, RabbitMQ
from tests.faults.lab import on_each_configuration


def faults_for(database, broker):
    """PostgreSQL with Redis gets them all, and the others those that reach their own server."""
    if isinstance(broker, RabbitMQ):
        # RabbitMQ takes seconds to start, and another test wipes it.
        return (
            faults.kill_worker,
            faults.cut_broker,
            faults.stall_broker,
            faults.lose_broker_replies,
        )
    if isinstance(database, MariaDB):
        on_database = [fault for fault in faults.ALL if "database" in fault.__name__]
        in_tasks = faults.kill_child_in_task, faults.kill_child_in_later_runs
        in_tasks += (faults.kill_child_after_inline_task,)
        return (*in_tasks, faults.freeze_worker_in_transaction, *on_database)
    return faults.ALL


@on_each_configuration
def test_every_guarantee_holds_through_each_kind_of_fault(database, broker, tmp_path):
    kinds = faults_for(database, broker)
    mix = Mix(
        deposits=160, group_size=20, rate=40, longest_term=1, mischief_every=1, longest_backlog=80
    )
    plan = campaign.Plan(mix, len(kinds), kinds, longest_fault=0.5)

    verdict = campaign.run(plan, database, broker, tmp_path)

    assert verdict.is_clean, {kind: found[:5] for kind, found in verdict.findings.items() if found}
    assert min(verdict.messages, verdict.timeouts) >= 160
    assert verdict.orders >= 8 and verdict.workflows >= 4 and verdict.cancels >= 2
    ledger = Ledger(database.url())
    items = {entry.item.rpartition("-")[0] for entry in ledger.read()}
    indexed = {entry.item for entry in ledger.read("indexed")}
    ledger.engine.dispose()
    assert indexed == set(documents.KEYS)
    assert items >= set(mischief.ALL)
