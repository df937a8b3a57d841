"""celery-sagas as a Django app, with handlers that write through Django's ORM."""

from datetime import datetime

from benchmarks.contenders import processes
from benchmarks.contenders.celery_app import app, worker_command
from benchmarks.contenders.django_project import LedgerEntry
from benchmarks.contenders.processes import InvoiceIssued, InvoicePaid, stored
from celery_sagas.contrib.django import sagas

__all__ = ["app", "stored", "worker_command"]

processes.register(sagas)
processes.effects["row"] = lambda ctx, number: LedgerEntry.objects.create(number=number)


def prepare() -> None:
    sagas.migrate()


def issue(number: str, due: datetime) -> None:
    sagas.send(InvoiceIssued(number=number, due=due))


def pay(number: str) -> None:
    sagas.send(InvoicePaid(number=number))
