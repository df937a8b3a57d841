"""Unique and debounced tasks, which the handlers of several workers enqueue under a few keys."""

import time

import sqlalchemy as sa
from celery import Task, shared_task

from celery_sagas import Context
from celery_sagas.store.tables import tasks
from chaos import app as bank
from chaos.app import Item
from chaos.ledger import TABLE, Entry, until_done

KEYS = ("unique-document", "debounced-document")


class Edited(Item):
    pass


def edited(message: Edited, ctx: Context) -> None:
    key, entries = message.saga, [Entry("handled", message.item)]
    if key.startswith("debounced"):
        task_id = ctx.enqueue(index.s(key), unique=key, debounce=0.1, max_wait=0.5)
        entries.append(Entry("edited", message.item, key))
    else:
        task_id = ctx.enqueue(index.s(key), unique=key)
    bank.RIG.ledger.write(ctx.session, *entries, Entry("enqueued", task_id))


@shared_task(bind=True, name="chaos.documents.index")
def index(task: Task, key: str) -> None:
    # Rows are counted, since a frozen worker's run may rightly overlap a later one.
    published = _count(tasks.c.unique_key == key, tasks.c.first_published_at.is_not(None))
    edits = _count(TABLE.c.event == "edited", TABLE.c.saga == key)
    time.sleep(0.05)
    entries = (
        Entry("ran", task.request.id, note=task.request.id),
        Entry("indexed", key, note=f"{edits} {published}"),
    )
    until_done(lambda: bank.RIG.ledger.commit(*entries))


def _count(*conditions: sa.ColumnElement[bool]) -> int:
    query = sa.select(sa.func.count()).where(*conditions)
    return until_done(lambda: bank.RIG.ledger.rows(query))[0][0]
