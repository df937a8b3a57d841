"""A timeout does not overtake a message that was stored before it was due."""

from datetime import datetime, timezone

from chaos.app import Issued, Paid
from tests.faults.lab import on_each_configuration, on_each_database


def invoices(names, due):
    moment = datetime.fromtimestamp(due, timezone.utc)
    return [Issued(item=name, saga=name, due=moment) for name in names]


def payments(names):
    return [Paid(item=f"{name}-paid", saga=name, in_full=True) for name in names]


@on_each_configuration
def test_invoices_paid_while_every_worker_is_down_and_the_broker_is_lost_are_not_overdue(lab):
    known, unknown, paid_first, unpaid = ([f"{kind}{n}" for n in range(20)] for kind in "ABCD")
    worker = lab.worker()
    lab.wait_for("handled", *lab.send(*lab.deposits(1)))
    due = lab.ledger.now() + 6
    lab.wait_for("handled", *lab.send(*invoices(known + unpaid[:10], due)))
    worker.kill()

    # The payments queue behind other work, and two thirds find no saga when their turn comes.
    lab.send(
        *payments(paid_first),
        *invoices(unknown + paid_first + unpaid[10:], due),
        *lab.deposits(150),
        *payments(known + unknown),
    )
    assert lab.ledger.now() < due, "The machine was too busy to pay in time."
    lab.broker.wipe()
    lab.broker.start()
    lab.wait_for_clock(due)
    lab.worker()
    lab.worker()

    lab.settle()
    assert {item for item in lab.items("fired") if "deposit" not in item} == set(unpaid)


@on_each_database
def test_an_invoice_is_not_overdue_while_its_payment_is_retried(new_lab):
    lab = new_lab(sagas_retry_delays=[0.5] * 200)
    lab.traps.set("payments-fail")
    due = lab.ledger.now() + 2
    lab.send(*invoices(["paid", "unpaid"], due), *payments(["paid"]))
    assert lab.ledger.now() < due, "The machine was too busy to pay in time."
    lab.worker()

    lab.wait_for("fired", "unpaid")
    lab.traps.springs("payment-failed")
    lab.wait_until(lambda: lab.traps.is_set("payment-failed"), "another retry")
    lab.traps.springs("payments-fail")

    lab.settle()
    assert lab.items("fired") == ["unpaid"]


def test_a_payment_in_the_failed_list_holds_no_timeout_back(lab):
    lab.traps.set("payments-fail")
    lab.sagas.send_many([*invoices(["A"], lab.ledger.now() + 1), *payments(["A"])])
    lab.worker()

    lab.wait_for("fired", "A")
    assert [entry.type for entry in lab.sagas.failed.list()] == ["Paid"]
