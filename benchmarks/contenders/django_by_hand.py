"""The invoice of `by_hand` on Django's ORM, writing a ledger row for each message."""

from datetime import datetime

from django.db import connection, models, transaction

from benchmarks.contenders import Stored, tables
from benchmarks.contenders.celery_app import app, worker_command
from benchmarks.contenders.django_project import LedgerEntry
from benchmarks.marks import mark

__all__ = ["app", "worker_command"]

app.conf.task_acks_late = True


class Invoice(models.Model):
    number = models.CharField(max_length=40, primary_key=True)
    due = models.DateTimeField(null=True, db_index=True)

    class Meta:
        app_label = "benchmarks"
        db_table = "invoices"


@app.task
@transaction.atomic
def issued(number: str, due: datetime) -> None:
    mark("issued", number)
    Invoice.objects.create(number=number, due=due)
    LedgerEntry.objects.create(number=number)


@app.task(autoretry_for=[Invoice.DoesNotExist], max_retries=None, default_retry_delay=0.05)
@transaction.atomic
def paid(number: str) -> None:
    invoice = Invoice.objects.select_for_update().get(number=number)
    mark("paid", number)
    invoice.due = None
    invoice.save(update_fields=["due"])
    LedgerEntry.objects.create(number=number)


def prepare() -> None:
    with connection.schema_editor() as editor:
        editor.create_model(Invoice)


def issue(number: str, due: datetime) -> None:
    issued.delay(number, due)


def pay(number: str) -> None:
    paid.delay(number)


def stored() -> Stored:
    waiting = tables.count("invoices WHERE due IS NOT NULL")
    return Stored(waiting, tables.count("invoices WHERE due IS NULL"), tables.written())
