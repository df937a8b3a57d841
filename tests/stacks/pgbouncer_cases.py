"""A short fault campaign in which every process reaches PostgreSQL through PgBouncer."""

import sqlalchemy as sa

from chaos import campaign, faults
from chaos.load import Mix
from chaos.servers import PgBouncer, PostgreSQL, Redis

ACCOUNT = "ordinary"


class OrdinaryPool(PgBouncer):
    """Its clients have an account that owns one database, and has no other right."""

    def use_new_database(self):
        self._behind.use_new_database()
        run(self._behind, f"ALTER DATABASE {self._behind.name} OWNER TO {ACCOUNT}")


def run(server, statement):
    with sa.create_engine(server.url(), poolclass=sa.NullPool).begin() as connection:
        result = connection.exec_driver_sql(statement)
        return result.scalar() if result.returns_rows else None


def test_every_guarantee_holds_in_transaction_mode(tmp_path):
    kinds = (
        faults.kill_child_in_handler,
        faults.kill_child_in_later_runs,
        faults.kill_worker,
        faults.restart_database,
    )
    mix = Mix(deposits=160, group_size=20, rate=40, longest_term=1, longest_backlog=80)
    plan = campaign.Plan(mix, len(kinds), kinds, longest_fault=0.5)

    with PostgreSQL() as server, Redis() as broker:
        run(server, f"CREATE USER {ACCOUNT}")
        with OrdinaryPool(server, ACCOUNT) as pool:
            assert run(pool, "SHOW is_superuser") == "off"
            verdict = campaign.run(plan, pool, broker, tmp_path)

    assert verdict.is_clean, {kind: found[:5] for kind, found in verdict.findings.items() if found}
    assert verdict.messages >= 160 and verdict.workflows >= 4 and verdict.cancels >= 2
    logs = "".join(log.read_text() for log in tmp_path.glob("worker*.log"))
    assert logs and "prepared statement" not in logs
