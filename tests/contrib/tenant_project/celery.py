import os

from asgiref.sync import sync_to_async
from django.db import connection
from tenant_schemas_celery.app import CeleryApp

from tests.tasks.work import Journal

app = CeleryApp("tenants")
app.config_from_object("django.conf:settings", namespace="CELERY")


@app.task(name="note")
def note(label):
    """Write down the schema that the database really uses."""
    with connection.cursor() as cursor:
        cursor.execute("select current_schema()")
        Journal(os.environ["TENANTS_JOURNAL"]).add(label, schema=cursor.fetchone()[0])


@app.task(name="note again")
def note_again(label):
    """Fail the first attempt, so that only the second is written down."""
    journal = Journal(os.environ["TENANTS_JOURNAL"])
    if not journal.is_open(label):
        journal.open(label)
        raise ValueError("Not yet.")
    note.run(label)


@app.task(name="note awaited", bind=True)
async def note_awaited(self, label):
    """Query as the ORM's async methods do."""
    assert self.request.id
    await sync_to_async(note.run)(label)
