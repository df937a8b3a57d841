"""A real endpoint, and what passes between it and a monitor."""

import sqlite3
from contextlib import closing
from datetime import timedelta

import sqlalchemy as sa

from celery_sagas import Context, Message, Saga, handles, on_timeout, starts
from celery_sagas.admin.monitor import tables
from celery_sagas.admin.monitor.syncing import Syncer
from celery_sagas.broker import snapshots
from tests.monitor.reporting import dump, feed


class Opened(Message):
    id: str
    secret: str = ""
    cron: str | None = None


class Closed(Message):
    id: str


class Remind(Message):
    secret: str


class Account(Saga, key="id"):
    id: str

    @starts
    def opened(self, message: Opened, ctx: Context) -> None:
        when = {"cron": message.cron} if message.cron else {"delay": timedelta(days=1)}
        ctx.request_timeout(Remind(secret=message.secret), name="reminder", **when)

    @handles
    def closed(self, message: Closed, ctx: Context) -> None:
        ctx.complete()

    @on_timeout
    def remind(self, timeout: Remind, ctx: Context) -> None:
        pass


def at_endpoint(endpoint):
    paused = {row.id for row in endpoint.rows("sagas") if row.paused_at}
    return {
        row.id: (row.version, row.due_at, row.payload, row.name, row.cron, row.saga_id in paused)
        for row in endpoint.rows("timeouts")
    }


def at_monitor(store):
    t, r = tables.timeouts.c, tables.reports.c
    query = sa.select(t.id, t.version, t.due_at, r.payload, t.name, t.cron, t.paused)
    rows = store.rows(query.where(t.status == "pending", r.id == t.schedule_report))
    return {row.pop("id"): tuple(row.values()) for row in rows}


def holds(store, secret):
    return secret in str(dump(store))


def copy_database(source, target):
    """Back up or restore an SQLite file, which may be in use."""
    with closing(sqlite3.connect(source)) as old, closing(sqlite3.connect(target)) as new:
        old.backup(new)


class Pair:
    """An endpoint and a monitor on one clock. The test carries their messages, or loses them."""

    def __init__(self, endpoint, store):
        self.endpoint, self.store = endpoint, store
        store.now = lambda: endpoint.now
        self.requests = []
        self.syncer = Syncer(store, self.requests.append, lambda queue: len(self.requests))

    def take(self):
        """Return what the endpoint has published since the last time."""
        self.endpoint.run()
        rows, self.endpoint.publisher.published = self.endpoint.publisher.published, []
        return [(row.headers, row.body) for row in rows]

    def deliver(self, messages=None):
        self.endpoint.now += timedelta(milliseconds=1)
        feed(self.store, *(self.take() if messages is None else messages))

    def ask(self, seconds=0.001):
        """Let time pass, and have the endpoint answer what is due. Returns how many requests."""
        self.endpoint.now += timedelta(seconds=seconds)
        self.syncer.ask()
        count = len(self.requests)
        while self.requests:
            snapshots.answer(self.endpoint.runtime, self.requests.pop().body)
        return count

    def sync(self, after=60):
        """Go on for as long as the monitor asks within a few seconds. Returns how many pages."""
        pages = 0
        while self.ask(3 if pages else after):
            self.deliver()
            pages += 1
            assert pages < 1000
        return pages

    @property
    def agrees(self):
        return at_monitor(self.store) == at_endpoint(self.endpoint)
