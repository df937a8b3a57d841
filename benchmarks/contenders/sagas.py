"""celery-sagas, on default settings unless the trial's "settings" option says otherwise."""

import zlib
from datetime import datetime
from pathlib import Path

import sqlalchemy as sa

import celery_sagas
from benchmarks.contenders import processes, tables
from benchmarks.contenders.celery_app import app, trial, worker_command
from benchmarks.contenders.orm import LedgerEntry
from benchmarks.contenders.processes import InvoiceIssued, InvoicePaid, OrderPlaced, stored
from benchmarks.trial import ROOT
from celery_sagas import Context, Sagas

__all__ = ["app", "stored", "worker_command"]

app.conf.sagas_database_url = trial.database_url
app.conf.sagas_report_queue = f"{trial.name}.reports"
app.conf.update(trial.options.get("settings", {}))
pool = trial.options.get("pool")
engine = sa.create_engine(trial.database_url, pool_size=pool, max_overflow=0) if pool else None
sagas = Sagas(app, engine=engine)
if trial.contender != "workflows":
    processes.register(sagas)

# The sender and every worker come this way, so no figure can be credited to the wrong code.
if not Path(celery_sagas.__file__).parents[1].samefile(ROOT):
    raise ImportError(f"This trial is of {ROOT}, but it imported {celery_sagas.__file__}.")


def add_row(ctx: Context, number: str) -> None:
    ctx.session.add(LedgerEntry(number=number))


def add_to_counter(ctx: Context, number: str) -> None:
    counters = tables.counters
    row = counters.c.id == zlib.crc32(ctx.message_id.encode()) % tables.COUNTERS
    ctx.session.execute(counters.update().where(row).values(total=counters.c.total + 1))


processes.effects.update(row=add_row, counter=add_to_counter)


def prepare() -> None:
    sagas.migrate()


def issue(number: str, due: datetime, alert: bool = False) -> None:
    sagas.send(InvoiceIssued(number=number, due=due, alert=alert))


def pay(number: str) -> None:
    sagas.send(InvoicePaid(number=number))


def order(account: str, number: str) -> None:
    sagas.send(OrderPlaced(account=account, number=number))
