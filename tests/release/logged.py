"""Run under the last release: log events of each kind, and try to write after the migration."""

import json
import sys
from datetime import datetime, timezone

import sqlalchemy as sa
from celery import signature

from celery_sagas import Message, Saga, handles, on_timeout, starts
from celery_sagas.testing import Harness

KEYS = ("moved", "paid", "aborted", "terminated", "early")
IN_BOTH = ("rescheduled", "triggered", "cancelled")
WHO = {"actor": "ann", "reason": "ticket 7"}


class Issued(Message):
    name: str


class Paid(Message):
    name: str


class Due(Message):
    text: str = ""


class Invoice(Saga, key="name"):
    name: str
    notes: list[str] = []

    @starts
    def issued(self, message: Issued, ctx):
        ctx.request_timeout(Due(text="first"), delay=100)
        ctx.request_timeout(Due(text="second"), delay=200)

    @handles
    def paid(self, message: Paid, ctx):
        ctx.complete()

    @on_timeout
    def due(self, timeout: Due, ctx):
        self.notes.append(timeout.text)


def harness(url):
    now = datetime(2031, 1, 1, tzinfo=timezone.utc)
    return Harness(Invoice, database=url, now=now, sagas_endpoint="logged", sagas_journal="full")


def log(h):
    """Returns the ids of the timeouts."""
    for name in KEYS[:4]:
        h.send(Issued(name=name))
    ids = [each.id for each in h.sagas.timeouts.list()]
    first, second = h.sagas.timeouts.list(key="moved")
    h.advance(1), h.sagas.timeouts.reschedule(first, delay=50, message=Due(text="new"), **WHO)
    h.advance(1), h.sagas.timeouts.trigger(first, **WHO)
    h.advance(1), h.sagas.timeouts.cancel(second, **WHO)
    h.send(Paid(name="paid")), h.send(Paid(name="paid")), h.send(Paid(name="early"))
    h.instances.abort(Invoice, "aborted", **WHO), h.instances.terminate(Invoice, "terminated")
    h.send(Issued(name="moved"))
    return ids + [each.id for each in h.sagas.timeouts.list()]


def told(h, ids):
    def plain(event, names):
        what = "rescheduled" if event.event == "brought forward" else event.event
        return [what, *(repr(getattr(event, name)) for name in f"at saga_id type {names}".split())]

    of_step = "body changes effects actor reason"
    of_timeout = "version trigger_id due_at payload operation_id actor reason"
    return {
        "journals": {k: [plain(e, of_step) for e in h.instances.journal(Invoice, k)] for k in KEYS},
        "histories": {i: [plain(e, of_timeout) for e in h.sagas.timeouts.history(i)] for i in ids},
    }


def try_to_write(h, timeout):
    sagas, errors = h.sagas, {}
    for name, write in {
        "send": lambda: sagas.send(Issued(name="new")),
        "send once": lambda: sagas.send(Issued(name="new"), message_id="once"),
        "ask": lambda: sagas.ask(Issued(name="new")),
        "enqueue": lambda: sagas.enqueue(signature("task")),
        "schedule": lambda: sagas.schedule(signature("task"), cron="@daily", key="daily"),
        "cancel": lambda: sagas.timeouts.cancel(timeout),
        "pause": lambda: sagas.instances.pause(Invoice, "moved"),
        "erase": lambda: sagas.instances.erase(Invoice, "paid"),
        "work": lambda: h.advance(1000),
    }.items():
        errors[name] = None
        try:
            write()
        except sa.exc.DBAPIError:
            errors[name] = "DBAPIError"
    return errors


if __name__ == "__main__":
    with harness(sys.argv[1]) as h:
        ids = log(h)
        print(json.dumps(told(h, ids)), flush=True)
        input()
        print(json.dumps(try_to_write(h, ids[-1])))
