"""The demo's Celery app. The narrator and the worker each point it at the same folder."""

from pathlib import Path
from typing import Any

import sqlalchemy as sa
from celery import Celery

from celery_sagas import Context, Sagas
from celery_sagas.broker import patches
from celery_sagas.demo.checkout import checkout
from celery_sagas.demo.sagas import CourierPickup, Outcome, OverdueInvoice, PremiumCustomer

PICKUP_SECONDS = 1

# The default is a second.
patches.poll_sqlalchemy_every(0.05)

outcomes = sa.Table(
    "outcomes", sa.MetaData(), sa.Column("subject", sa.Text), sa.Column("text", sa.Text)
)

app = Celery("demo", set_as_current=False)
sagas = Sagas(app)
sagas.register(checkout, OverdueInvoice, PremiumCustomer, CourierPickup)


@sagas.handler
def record(message: Outcome, ctx: Context) -> None:
    ctx.session.execute(outcomes.insert().values(subject=message.subject, text=message.text))


def settings_for(folder: Path) -> dict[str, Any]:
    return {
        "broker_url": f"sqla+sqlite:///{folder / 'broker.sqlite3'}",
        "broker_connection_retry_on_startup": True,
        "sagas_database_url": f"sqlite:///{folder / 'sagas.sqlite3'}",
        "sagas_call_lease": 2,
        "sagas_journal": "full",
        "sagas_report_timeouts": True,
        "sagas_report_queue": "reports",
        "sagas_shorten": {"PickupDeadline": PICKUP_SECONDS},
    }
