"""`--console`: fill the demo's endpoint with something for every page, and serve the console."""

import random
from collections.abc import Callable, Iterator
from datetime import datetime, timedelta, timezone
from decimal import Decimal
from functools import partial

from celery_sagas import Message
from celery_sagas.admin.cli.serving import Site, checked_site
from celery_sagas.admin.operations import Operations
from celery_sagas.demo.checkout import CheckedOut
from celery_sagas.demo.sagas import InvoiceIssued, InvoicePaid, OrderPlaced, PickupRequested
from celery_sagas.demo.stage import Stage
from celery_sagas.testing.waiting import wait_until

_ACCOUNTS = ("acme", "globex", "initech", "umbrella")


def console_scene(port: int) -> Callable[[Stage], None]:
    """Fails at once, before a worker is started, if the extra is not installed."""
    return partial(_show_console, site=checked_site("127.0.0.1", port))


def _show_console(stage: Stage, site: Site) -> None:
    from celery_sagas.admin.console.app import build_console

    stage.heading("Adding invoices and orders, so that there is more to look at")
    operations = Operations(stage.sagas, actor="demo")
    stage.sagas.send_many(list(_messages()))
    wait_until(lambda: operations.status().backlog == 0, "the sample data", workers=[stage.worker])
    _change_some(stage, operations)
    print("The worker keeps running, so what you change takes effect. Ctrl-C ends the demo.")
    site.serve(build_console(stage.sagas, site.access), "console")


def _messages() -> Iterator[Message]:
    dice, now = random.Random(1), datetime.now(timezone.utc)
    for number in range(1001, 1161):
        days = dice.triangular(0, 34, 6)
        yield InvoiceIssued(number=f"INV-{number}", due=now + timedelta(days=days))
    yield InvoiceIssued(number="INV-1161", due=now + timedelta(minutes=2))
    for number in range(1001, 1011):
        yield InvoicePaid(number=f"INV-{number}")
    for number in range(1, 13):
        amount = Decimal(dice.randrange(20, 200))
        yield OrderPlaced(order=f"O-{number}", account=dice.choice(_ACCOUNTS), amount=amount)
    yield CheckedOut(order="C-3")
    yield PickupRequested(parcel="P-1")
    # This payment is held, as its invoice was never issued. The orders fail until they are edited.
    yield InvoicePaid(number="INV-2000")
    yield OrderPlaced(order="O-13", account="acme", amount=Decimal(-40))
    yield OrderPlaced(order="O-14", account="globex", amount=Decimal(-75))


def _change_some(stage: Stage, operations: Operations) -> None:
    invoice, *_ = stage.sagas.timeouts.list(key="INV-1011")
    operations.timeouts.reschedule(invoice.id, by=timedelta(days=14), reason="Asked for more time")
    order, *_ = stage.sagas.timeouts.list(key="acme")
    operations.timeouts.reschedule(order.id, message='{"amount": "15"}', reason="Partly refunded")
