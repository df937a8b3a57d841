"""The scenes. Lines from "worker" and "report" are read from the log, database and broker."""

import inspect
import textwrap
from datetime import datetime, timedelta, timezone
from decimal import Decimal

from celery_sagas.demo.app import PICKUP_SECONDS
from celery_sagas.demo.checkout import Approved, CheckedOut, checkout
from celery_sagas.demo.operator_client import Report
from celery_sagas.demo.sagas import InvoiceIssued, InvoicePaid, OrderPlaced, PickupRequested
from celery_sagas.demo.stage import Stage


def crash(stage: Stage) -> None:
    stage.heading("A checkout is one async function, whose steps are Celery tasks")
    print(f"\n{textwrap.indent(inspect.getsource(checkout.function), '    ')}")
    stage.say("app", "Check out C-1.")
    stage.sagas.send(CheckedOut(order="C-1"))
    stage.tell_task("reserve", "C-1")
    stage.tell_task("charge", "C-1")
    stage.heading("The worker is killed during the charge, and nothing is lost")
    stage.say("demo", "kill -9 the worker, and start another.")
    stage.replace_worker()
    stage.tell_task("charge", "C-1", run=2)


def operator(stage: Stage) -> None:
    stage.heading("An operator moves its timeout, with only a broker connection")
    first = _tell(stage, stage.report(CorrelationPropertyValue="C-1"))
    _move(stage, first, "Allow 7 days for the approval", days=7)
    _move(stage, first, "From a stale screen, make it 60 days", days=60)
    stage.say("app", "Approve C-1.")
    stage.sagas.send(Approved(order="C-1"))
    stage.tell_task("ship", "C-1")


def undo(stage: Stage) -> None:
    stage.heading("Nobody approves the next order, so its steps are undone, newest first")
    stage.say("app", "Check out C-2.")
    stage.sagas.send(CheckedOut(order="C-2"))
    _move(stage, stage.report(CorrelationPropertyValue="C-2"), "Trigger its timeout now", days=0)
    stage.tell_task("refund", "C-2")
    stage.tell_task("release", "C-2")
    instances = stage.sagas.instances
    stage.wait(lambda: instances.list(saga=checkout, status="aborted"), "the end of the abort")
    for entry in instances.journal(checkout, "C-2"):
        about = entry.reason or entry.task or entry.type
        stage.say("journal", f"{entry.event}: {about}" if about else entry.event)


def invoices(stage: Stage) -> None:
    stage.heading("Sagas can be classes too: an invoice is overdue unless it is paid in time")
    stage.say("app", "Issue A-1 and A-2, both due in a second. Pay A-1.")
    due = _from_now(seconds=1)
    issued = [InvoiceIssued(number=number, due=due) for number in ("A-1", "A-2")]
    stage.sagas.send_many([*issued, InvoicePaid(number="A-1")])
    stage.tell_outcome("A-1")
    stage.tell_outcome("A-2")


def discount(stage: Stage) -> None:
    stage.heading("10% off once an account has ordered more than $300 in 30 days")
    for order, amount in (("O-1", 200), ("O-2", 150), ("O-3", 100)):
        stage.say("app", f"Place {order} for ${amount}.")
        stage.sagas.send(OrderPlaced(order=order, account="acme", amount=Decimal(amount)))
        stage.tell_outcome(order)
    waiting = stage.sagas.timeouts.list(saga="PremiumCustomer", key="acme")
    stage.say("database", f"{len(waiting)} timeouts wait to take those orders off the total.")


def pickup(stage: Stage) -> None:
    stage.heading(f"A courier has 5 hours, which a setting shortens to {PICKUP_SECONDS} second")
    stage.say("app", "Request a pickup of P-1.")
    stage.sagas.send(PickupRequested(parcel="P-1"))
    stage.tell_outcome("P-1")


CHECKOUT_SCENES = (crash, operator, undo)
SCENES = (*CHECKOUT_SCENES, invoices, discount, pickup)


def _move(stage: Stage, seen: Report, intent: str, days: int) -> None:
    stage.say("operator", f"{intent} (version {seen['Version']}, to {seen['ManagementAddress']}).")
    operation = stage.operator.reschedule(seen, _from_now(days=days))
    _tell(stage, stage.report(OperationId=operation))


def _tell(stage: Stage, report: Report) -> Report:
    detail = report.get("Reason") or f"version {report['Version']}"
    if due := report.get("DueTime"):
        detail += f", due {due[:10]}"
    stage.say("report", f"{report['Report']}: {detail}.")
    return report


def _from_now(**duration: float) -> datetime:
    return datetime.now(timezone.utc) + timedelta(**duration)
