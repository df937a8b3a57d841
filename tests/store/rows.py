"""Rows for the store's tests, at times counted in seconds from a fixed moment."""

from dataclasses import replace
from datetime import datetime, timedelta, timezone

import pytest

from celery_sagas.api.ids import new_id
from celery_sagas.api.times import EARLIEST
from celery_sagas.engine.meta import CallMeta, MessageMeta, TaskMeta
from celery_sagas.engine.rows import CallRow, MessageRow, TaskRow, TimeoutRow

T0 = datetime(2031, 3, 30, 1, 30, 0, 999_999, tzinfo=timezone.utc)
SECOND = timedelta(seconds=1)

on_servers = pytest.mark.parametrize("url", ["postgresql", "mysql", "psycopg2"], indirect=True)
on_postgresql = pytest.mark.parametrize("url", ["postgresql", "psycopg2"], indirect=True)


def at(seconds):
    return T0 + timedelta(seconds=seconds)


def message(name, seconds=0, **fields):
    row = MessageRow(name, "message", "T", b"{}", {}, MessageMeta(), at(seconds), at(seconds))
    return replace(row, **fields)


def timeout(seconds, saga_id="s", **fields):
    row = TimeoutRow(
        new_id(), "S", "k", saga_id, None, "T", b"{}", "j", {}, 1, new_id(), at(seconds)
    )
    return replace(row, **fields)


def outgoing(name, key, seconds=0):
    return TaskRow(
        name,
        "task",
        "t",
        None,
        b"",
        {},
        TaskMeta(),
        key,
        due_at=at(seconds),
        available_at=at(seconds),
    )


def call(saga_id):
    return CallRow(new_id(), saga_id, "running", 1, b"s", b"u", CallMeta(), {})


def set_clock(store, seconds):
    store.sql.clock = lambda: at(seconds)


def claim(store, token="t", most=10, now=100, floor=EARLIEST, lane=None):
    """Lease rows for a second. The store's clock stays at `now`."""
    set_clock(store, now)
    rows = store.messages.claim(token, SECOND, most, floor, lane)
    return sorted(rows, key=lambda row: row.seq)


def stored(store, *rows):
    """Add the rows to an endpoint that has none, and give them as stored."""
    store.messages.add(rows)
    found = claim(store, "adding", len(rows), now=10**6)
    store.messages.hand_back([row.seq for row in found])
    set_clock(store, 100)
    return sorted(store.messages.get([row.seq for row in found]), key=lambda row: row.seq)


def ids(rows):
    return [row.message_id for row in rows]


def column(rows):
    return [row[0] for row in rows]
