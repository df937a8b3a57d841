"""A short run of `make chaos` on each configuration."""

from chaos import campaign, faults, mischief
from chaos.ledger import Ledger
from tests.faults.lab import on_each_configuration

# RabbitMQ takes seconds to start, and another test wipes it.
WITHOUT_WIPE = tuple(fault for fault in faults.ALL if fault is not faults.wipe_broker)


@on_each_configuration
def test_every_guarantee_holds_through_each_kind_of_fault(database, broker, tmp_path):
    kinds = faults.ALL if broker.url().startswith("redis") else WITHOUT_WIPE
    plan = campaign.Plan(
        deposits=1000,
        faults=len(kinds),
        kinds=kinds,
        rate=120,
        longest_term=2,
        longest_fault=0.5,
        mischief_every=1,
    )

    verdict = campaign.run(plan, database, broker, tmp_path)

    assert verdict.is_clean, verdict.findings
    assert min(verdict.messages, verdict.timeouts) >= 1000
    ledger = Ledger(database.url())
    items = {entry.item.rpartition("-")[0] for entry in ledger.read()}
    ledger.engine.dispose()
    assert items >= set(mischief.ALL)
