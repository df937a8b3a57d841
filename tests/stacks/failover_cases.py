"""A primary and a replica change places, and the address that leads to them follows late."""

from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta

import pytest
import sqlalchemy as sa

from celery_sagas import Message
from celery_sagas.api.times import utc_now
from chaos.proxy import Proxy
from chaos.server import HOST, program
from chaos.servers import PostgreSQL
from tests.contrib.depot import depot  # noqa: F401
from tests.stacks.databases import MySQL
from tests.support import wait_until
from tests.support.servers import fresh_database, ordinary_account, variable


class Opened(Message):
    number: str
    due: str


def sql(server, *statements):
    """Run them as the administrator, and return the last one's rows."""
    engine = sa.create_engine(server.url(), poolclass=sa.NullPool, isolation_level="AUTOCOMMIT")
    with engine.connect() as connection:
        *_, result = map(connection.exec_driver_sql, statements)
        return result.all() if result.returns_rows else None


class Address(Proxy):
    """Like a name in the DNS, it changes only where new connections go."""

    def point_at(self, server):
        self._server_port = server.port


class Standby(PostgreSQL):
    def __init__(self, primary):
        super().__init__()
        self._primary = primary

    def _prepare(self, stack):
        source = [f"--host={HOST}", f"--port={self._primary.port}", "--username=chaos"]
        options = ["--pgdata=data", "--write-recovery-conf", "--checkpoint=fast", "--no-sync"]
        self._run([program("pg_basebackup", "postgresql"), *source, *options])


class PostgreSQLPair:
    def __init__(self, stack):
        self.old = stack.enter_context(PostgreSQL())
        self.new = stack.enter_context(Standby(self.old))

    def fail_over(self):
        [(written,)] = sql(self.old, "SELECT pg_current_wal_lsn()")
        replayed = f"SELECT 1 WHERE pg_last_wal_replay_lsn() >= '{written}'"
        wait_until(lambda: sql(self.new, replayed), "the standby to catch up")
        self.old.kill()
        sql(self.new, "SELECT pg_promote()")
        (self.old.folder / "data" / "standby.signal").touch()
        self.old.start()


class MySQLPair:
    """The replica has a filter, which MySQL does not support together with XA."""

    def __init__(self, stack):
        gtids = "--gtid-mode=ON", "--enforce-gtid-consistency=ON"
        self.old = stack.enter_context(MySQL("8.4", *gtids))
        filtered = "--server-id=2", "--replicate-ignore-db=elsewhere"
        self.new = stack.enter_context(MySQL("8.4", *gtids, *filtered))
        source = f"SOURCE_HOST = '{HOST}', SOURCE_PORT = {self.old.port}, SOURCE_AUTO_POSITION = 1"
        sql(
            self.new,
            f"CHANGE REPLICATION SOURCE TO {source}, GET_SOURCE_PUBLIC_KEY = 1",
            "START REPLICA USER = 'sagas' PASSWORD = 'for-tests'",
        )

    def fail_over(self):
        [(done,)] = sql(self.old, "SET GLOBAL read_only = ON", "SELECT @@gtid_executed")
        assert sql(self.new, f"SELECT WAIT_FOR_EXECUTED_GTID_SET('{done}', 60)") == [(0,)]
        sql(self.new, "STOP REPLICA")
        assert "XA" not in (self.new.folder / "output.log").read_text()


@contextmanager
def cluster(kind, monkeypatch):
    with ExitStack() as stack:
        pair = {"postgresql": PostgreSQLPair, "mysql": MySQLPair}[kind](stack)
        address = stack.enter_context(Address(pair.old))
        monkeypatch.setenv(variable(kind), address.url)
        account = stack.enter_context(ordinary_account(kind))
        yield pair, address, stack.enter_context(fresh_database(kind, account=account))


@pytest.mark.parametrize(
    ("kind", "options"),
    [("postgresql", {}), ("postgresql", {"pool": True}), ("mysql", {})],
    ids=["postgresql", "postgresql-pool", "mysql"],
)
def test_a_worker_and_a_sender_follow_the_primary(kind, options, depot, monkeypatch):  # noqa: F811
    """The worker is on Django's connections, and the sender on an engine of ours."""

    def open_parcel(number, seconds):
        site.sagas.send(Opened(number=number, due=str(utc_now() + timedelta(seconds=seconds))))

    def entries():
        return set(site.sql("SELECT text FROM depot_entry"))

    with cluster(kind, monkeypatch) as (pair, address, url):
        site = depot(url, options)
        worker = site.worker(pool="threads", concurrency=2)
        open_parcel("before", 3600)
        wait_until(lambda: entries() == {"opened before"})

        pair.fail_over()
        with pytest.raises(sa.exc.DBAPIError, match=r"read.only"):
            open_parcel("refused", 0)
        site.app.send_task("celery_sagas.wake", queue=site.sagas.settings.endpoint)
        wait_until(lambda: "read-only" in worker.logs(), "the worker to meet the old primary")
        # This leaves the sender with a connection to the old primary.
        [timeout] = site.sagas.timeouts.list()

        address.point_at(pair.new)
        with suppress(sa.exc.DBAPIError):
            open_parcel("refused", 0)
        open_parcel("after", 1)
        site.sagas.timeouts.reschedule(timeout.id, delay=1)
        wanted = {
            f"{what} {which}" for what in ("opened", "expired") for which in ("before", "after")
        }
        wait_until(lambda: entries() == wanted, "both timeouts to fire on the new primary")
        assert site.sagas.failed.list() == []
        assert worker.stop() == 0
