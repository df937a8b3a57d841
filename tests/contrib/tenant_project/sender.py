"""Sends the same work for two tenants, as their requests would."""

import django
from asgiref.sync import async_to_sync
from celery import chord
from django.core.management import call_command
from django.db import connection, transaction
from django_tenants.utils import schema_context

django.setup()

from celery_sagas.contrib.django import sagas  # noqa: E402
from tests.contrib.tenant_project.celery import note, note_awaited  # noqa: E402
from tests.contrib.tenant_project.models import Tenant  # noqa: E402
from tests.contrib.tenant_project.sagas import Begin  # noqa: E402


def send_all(tenant):
    def task(way):
        return note.si(f"{tenant} {way}")

    task("delay").delay()
    sagas.enqueue(task("enqueue"))
    sagas.schedule(task("schedule"), delay=0.1)
    sagas.enqueue(task("chain 1") | task("chain 2"))
    sagas.enqueue(chord([task("header")], task("body")))
    async_to_sync(sagas.aio.enqueue)(task("async"))
    sagas.schedule(task("cron"), cron="0 3 1 1 *", key=tenant)
    sagas.enqueue(note_awaited.si(f"{tenant} async def"))
    sagas.send(Begin(tenant=tenant))


call_command("migrate_schemas", "--shared", "--run-syncdb", verbosity=0)
for name in ("acme", "zenith"):
    Tenant.objects.create(schema_name=name)
    with connection.cursor() as cursor:
        cursor.execute(f"create schema {name}")
    with transaction.atomic(), schema_context(name):
        send_all(name)
    sagas.schedules.trigger(name)
