"""The campaign's application and checker, for a test that makes one fault by hand."""

import itertools
import uuid
from contextlib import ExitStack
from dataclasses import replace

import pytest
import sqlalchemy as sa

from celery_sagas.testing.waiting import wait_until
from chaos.app import Deposit
from chaos.checker import check
from chaos.ledger import Entry, Ledger
from chaos.processes import Process
from chaos.proxy import Proxy
from chaos.rig import Rig
from tests.support.progress import progress_in

on_each_database = pytest.mark.parametrize("database", ["postgresql", "mariadb"], indirect=True)
on_each_broker = pytest.mark.parametrize("broker", ["redis", "rabbitmq"], indirect=True)
on_each_configuration = pytest.mark.parametrize(
    ("database", "broker"),
    [("postgresql", "redis"), ("postgresql", "rabbitmq"), ("mariadb", "redis")],
    indirect=True,
)


class Lab:
    """Its processes reach the servers through proxies. The test's own `sagas` does not."""

    def __init__(self, folder, database, broker, settings):
        self.database, self.broker = database, broker
        self.database_link, self.broker_link = Proxy(database), Proxy(broker)
        self.endpoint = settings.get("sagas_endpoint", f"bank{uuid.uuid4().hex[:8]}")
        names = {"sagas_endpoint": self.endpoint, "task_default_queue": f"{self.endpoint}.tasks"}
        urls = (self.database_link.url, self.broker_link.url)
        self.rig = Rig("tests.faults.app:build", folder, *urls, names | settings)
        self.ledger, self.traps = Ledger(database.url()), self.rig.traps
        self.sagas = replace(self.rig, database_url=database.url(), broker_url=broker.url()).build()
        self._numbers = itertools.count()
        self._stack = ExitStack()

    def __enter__(self):
        self.sagas.migrate()
        self.ledger.create()
        self._stack.callback(self.ledger.engine.dispose)
        self._stack.callback(self.sagas.close)
        self._stack.enter_context(self.database_link)
        self._stack.enter_context(self.broker_link)
        return self

    def __exit__(self, *error):
        self._stack.close()
        for log in sorted(self.rig.folder.glob("*.log")):
            print(f"--- {log.name}\n{log.read_text(errors='replace')[-6000:]}")

    def process(self, target, *arguments, **changes):
        """Call `target(rig, *arguments)` in a new process. `changes` are to its rig."""
        log = self.rig.folder / f"process{next(self._numbers)}.log"
        process = Process(log, target, replace(self.rig, **changes), *arguments)
        self._stack.callback(process.kill)
        return process

    def worker(self, *options, **changes):
        name = f"{self.endpoint}-{next(self._numbers)}"
        return self.process("chaos.rig:run_worker", name, *options, **changes)

    def deposits(self, count, saga=None, term=0):
        """New messages, each for an account of its own unless one is named."""
        items = (f"deposit-{next(self._numbers)}" for _ in range(count))
        return [Deposit(item=item, saga=saga or item, term=term) for item in items]

    def send(self, *messages):
        """Send messages that the checker is to expect."""
        group = f"group-{next(self._numbers)}"
        self.sagas.send_many(messages)
        sent = [Entry("sent", message.item, message.saga, note=group) for message in messages]
        self.ledger.commit(*sent, Entry("stored", group))
        return messages

    def items(self, event):
        return [entry.item for entry in self.ledger.read(event)]

    def wait_for(self, event, *messages):
        wanted = {getattr(message, "item", message) for message in messages}

        def all_there():
            missing = wanted - set(self.items(event))
            assert not missing, f"missing {sorted(missing)[:10]}"
            return True

        self.wait_until(all_there, f'"{event}" in the ledger')

    def wait_until(self, condition, what="", timeout=60):
        """`timeout` counts from the last message that was finished."""
        return wait_until(
            condition,
            what,
            sagas=self.sagas,
            interval=0.1,
            timeout=timeout,
            progress=lambda: progress_in(self.ledger.engine),
        )

    def wait_for_clock(self, moment):
        self.wait_until(lambda: self.ledger.now() > moment, "the database's clock")

    def count(self, table):
        """How many rows one of the product's tables holds."""
        return self.sql(f"SELECT count(*) FROM celery_sagas_{table}")[0][0]

    def count_unsent(self):
        return self.count("tasks WHERE available_at IS NOT NULL")

    def sql(self, statement):
        with self.ledger.engine.begin() as connection:
            result = connection.execute(sa.text(statement))
            return result.all() if result.returns_rows else None

    def settle(self, parked=0, unsent=0):
        """Wait until no work is left, then demand that every guarantee held."""

        def is_done():
            # Counted first, as checking the whole ledger would take CPU from busy workers.
            left = self.count("messages"), self.count_unsent()
            assert left == (parked, unsent), left
            lost = check(self.ledger.read()).findings["lost"]
            assert not lost, lost[:10]
            # Again, as a timeout may have fired meanwhile and left more work.
            assert (self.count("messages"), self.count_unsent()) == left
            assert len(self.sagas.failed.list()) == parked
            return True

        self.wait_until(is_done, "all work to be done")
        verdict = check(self.ledger.read())
        assert verdict.is_clean, verdict.findings
        return verdict
