"""Forks, restarts and a pooler between the workers and the database."""

from chaos.app import Account
from chaos.rig import start_worker
from chaos.servers import PgBouncer
from tests.faults.app import Act
from tests.faults.lab import on_each_database


def query_then_fork(rig):
    sagas = rig.build()
    sagas.state(Account, "read at import")
    start_worker(sagas.app, "forking", "--max-tasks-per-child=3")


@on_each_database
def test_children_that_recycle_have_their_own_connections_and_all_reconnect(lab):
    lab.process(f"{__name__}:query_then_fork")

    for life in range(2):
        for number in range(3):
            item = f"{life}-{number}"
            lab.wait_for("handled", *lab.send(Act(item=item, saga="A", does="note_connection")))
        lab.send(*lab.deposits(10))
        lab.database.kill()
        lab.database.start()

    lab.settle()
    uses = {(entry.item, entry.note) for entry in lab.ledger.read("connection")}
    assert len({process for _, process in uses}) > 1
    assert len({connection for connection, _ in uses}) == len(uses)


def test_psycopg_works_through_pgbouncer_in_transaction_mode(lab, start_server):
    bouncer = start_server(PgBouncer(lab.database))
    workers = [lab.worker(database_url=bouncer.url()) for _ in range(2)]

    # psycopg prepares a statement on its sixth use, and PgBouncer then loses track of it.
    for number in range(8):
        mail = Act(item=f"mail-{number}", saga="A", does="send_mail")
        lab.wait_for("handled", *lab.send(mail, *lab.deposits(20, term=0.2)))

    lab.settle()
    for worker in workers:
        assert "prepared statement" not in worker.log.read_text()
    bouncer.kill()
