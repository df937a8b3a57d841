"""The Celery app. Run its `sagas migrate` command once, then a worker."""

import logging
import os

from celery import Celery

from celery_sagas import Context, Sagas
from examples.courier_pickup.saga import CourierPickup, EscalatePickup, NotifyCustomer

log = logging.getLogger(__name__)

app = Celery("shipping", broker="redis://localhost")
app.conf.sagas_database_url = os.environ.get("DATABASE_URL", "sqlite:///shipping.sqlite3")
sagas = Sagas(app)
sagas.register(CourierPickup)


@app.task
def send_mail(to: str, text: str) -> None:
    log.warning("Mail to %s: %s", to, text)


@sagas.handler
def escalate(message: EscalatePickup, ctx: Context) -> None:
    ctx.enqueue(send_mail.s("dispatch@example.com", f"Nobody collected {message.parcel}"))


@sagas.handler
def notify(message: NotifyCustomer, ctx: Context) -> None:
    ctx.enqueue(send_mail.s(message.customer, f"Parcel {message.parcel} is delayed"))
