import logging
import os

from celery import Celery

from celery_sagas import Context, Sagas
from examples.approvals.saga import Approval, Decided

log = logging.getLogger(__name__)

app = Celery("approvals", broker="redis://localhost")
app.conf.sagas_database_url = os.environ.get("DATABASE_URL", "sqlite:///approvals.sqlite3")
app.conf.sagas_journal = "full"
sagas = Sagas(app)
sagas.register(Approval)


@app.task
def tell_accounts(invoice: str, approved: bool) -> None:
    log.warning("Invoice %s is %s", invoice, "approved" if approved else "refused")


@sagas.handler
def decided(message: Decided, ctx: Context) -> None:
    ctx.enqueue(tell_accounts.s(message.invoice, message.approved))
