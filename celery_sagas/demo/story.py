"""The scenes. Lines from "worker" and "report" are read back from the database and the broker."""

from datetime import datetime, timedelta, timezone
from decimal import Decimal

from celery_sagas.demo.app import PICKUP_SECONDS
from celery_sagas.demo.operator_client import Report
from celery_sagas.demo.sagas import InvoiceIssued, InvoicePaid, OrderPlaced, PickupRequested
from celery_sagas.demo.stage import Stage


def invoices(stage: Stage) -> None:
    stage.heading("An invoice is overdue unless it is paid in time")
    stage.say("app", "Issue A-1 and A-2, both due in 2 seconds. Pay A-1.")
    due = _from_now(seconds=2)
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
    stage.heading(f"A courier has 5 hours, which a setting shortens to {PICKUP_SECONDS} seconds")
    stage.say("app", "Request a pickup of P-1.")
    stage.sagas.send(PickupRequested(parcel="P-1"))
    stage.tell_outcome("P-1")


def operator(stage: Stage) -> None:
    stage.heading("An operator manages a timeout, with only a broker connection")
    stage.say("app", "Issue A-3, due in 30 days.")
    stage.sagas.send(InvoiceIssued(number="A-3", due=_from_now(days=30)))
    first = _tell(stage, stage.report(CorrelationPropertyValue="A-3"))
    moved = _move(stage, first, "Give the customer 45 days", days=45)
    _move(stage, first, "From a stale screen, make it 60 days", days=60)
    _move(stage, moved, "Trigger it now", days=0)
    _tell(stage, stage.report(Report="SagaTimeoutTriggered", TimeoutId=first["TimeoutId"]))
    stage.tell_outcome("A-3")


SCENES = (invoices, discount, pickup, operator)


def _move(stage: Stage, seen: Report, intent: str, days: int) -> Report:
    stage.say("operator", f"{intent} (version {seen['Version']}, to {seen['ManagementAddress']}).")
    operation = stage.operator.reschedule(seen, _from_now(days=days))
    return _tell(stage, stage.report(OperationId=operation))


def _tell(stage: Stage, report: Report) -> Report:
    detail = report.get("Reason") or f"version {report['Version']}"
    if due := report.get("DueTime"):
        detail += f", due {due[:10]}"
    stage.say("report", f"{report['Report']}: {detail}.")
    return report


def _from_now(**duration: float) -> datetime:
    return datetime.now(timezone.utc) + timedelta(**duration)
