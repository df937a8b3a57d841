"""The Celery app. Run its `sagas migrate` command once, then a worker."""

import logging
import os

from celery import Celery

from celery_sagas import Context, Sagas
from examples.overdue_invoices.saga import InvoiceOverdue, OverdueInvoice

log = logging.getLogger(__name__)

app = Celery("billing", broker="redis://localhost")
app.conf.sagas_database_url = os.environ.get("DATABASE_URL", "sqlite:///billing.sqlite3")
sagas = Sagas(app)
sagas.register(OverdueInvoice)


@app.task
def alert_accounts(number: str) -> None:
    log.warning("Invoice %s is overdue", number)


@sagas.handler
def alert(message: InvoiceOverdue, ctx: Context) -> None:
    # A handler may run again; the task is published only when the handler has committed.
    ctx.enqueue(alert_accounts.s(message.number))
