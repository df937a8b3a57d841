"""A timeout does not overtake a message that was stored before it was due."""

from datetime import timedelta

from celery_sagas.api.times import utc_now
from chaos.app import Issued, Paid
from chaos.ledger import Entry
from tests.faults.lab import on_each_configuration, on_each_database
from tests.support.clocks import stopped_clock

SOON = timedelta(seconds=1)


def invoices(names, due):
    return [Issued(item=name, saga=name, due=due) for name in names]


def payments(names):
    return [Paid(item=f"{name}-paid", saga=name, in_full=True) for name in names]


def bring_forward(lab, due):
    for timeout in lab.sagas.timeouts.list(saga="Invoice", limit=100):
        lab.sagas.timeouts.reschedule(timeout.id, at=due)
        lab.ledger.commit(Entry("moved", timeout.key, timeout.key, 1, due.timestamp()))


@on_each_configuration
def test_invoices_paid_while_every_worker_is_down_and_the_broker_is_lost_are_not_overdue(lab):
    known, unknown, paid_first, unpaid = ([f"{kind}{n}" for n in range(20)] for kind in "ABCD")
    worker = lab.worker()
    lab.wait_for("handled", *lab.send(*lab.deposits(1)))
    tomorrow = utc_now() + timedelta(days=1)
    lab.wait_for("handled", *lab.send(*invoices(known + unpaid[:10], tomorrow)))
    worker.kill()

    with stopped_clock(lab.sagas) as now:
        due = now + SOON
        bring_forward(lab, due)
        # The payments queue behind other work, and two thirds find no saga when their turn comes.
        lab.send(
            *payments(paid_first),
            *invoices(unknown + paid_first + unpaid[10:], due),
            *lab.deposits(150),
            *payments(known + unknown),
        )
    lab.broker.wipe()
    lab.broker.start()
    lab.wait_for_clock(due.timestamp())
    lab.worker()
    lab.worker()

    lab.settle()
    assert {item for item in lab.items("fired") if "deposit" not in item} == set(unpaid)


@on_each_database
def test_an_invoice_is_not_overdue_while_its_payment_is_retried(new_lab):
    lab = new_lab(sagas_retry_delays=[0.5] * 1200)
    lab.traps.set("payments-fail")
    with stopped_clock(lab.sagas) as now:
        lab.send(*invoices(["paid", "unpaid"], now + 2 * SOON), *payments(["paid"]))
    lab.worker()

    lab.wait_for("fired", "unpaid")
    lab.traps.springs("payment-failed")
    lab.wait_until(lambda: lab.traps.is_set("payment-failed"), "another retry")
    lab.traps.springs("payments-fail")

    lab.settle()
    assert lab.items("fired") == ["unpaid"]


def test_a_payment_in_the_failed_list_holds_no_timeout_back(lab):
    lab.traps.set("payments-fail")
    with stopped_clock(lab.sagas) as now:
        lab.sagas.send_many([*invoices(["A"], now + SOON), *payments(["A"])])
    lab.worker()

    lab.wait_for("fired", "A")
    assert [entry.type for entry in lab.sagas.failed.list()] == ["Paid"]
