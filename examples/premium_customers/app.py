"""The Celery app. Run its `sagas migrate` command once, then a worker."""

import logging
import os

from celery import Celery

from celery_sagas import Context, Sagas
from examples.premium_customers.saga import OrderPriced, PremiumCustomer

log = logging.getLogger(__name__)

app = Celery("pricing", broker="redis://localhost")
app.conf.sagas_database_url = os.environ.get("DATABASE_URL", "sqlite:///pricing.sqlite3")
sagas = Sagas(app)
sagas.register(PremiumCustomer)


@app.task
def charge(order: str, price: str) -> None:
    log.warning("Order %s costs $%s", order, price)


@sagas.handler
def priced(message: OrderPriced, ctx: Context) -> None:
    ctx.enqueue(charge.s(message.order, str(message.price)))
