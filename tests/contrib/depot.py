"""The Django project as a deployment: its workers and commands, and a sender beside them."""

import json
import textwrap
from contextlib import ExitStack, closing

import pytest
import sqlalchemy as sa
from celery import Celery

from celery_sagas import Message, Sagas
from tests.contrib.processes import ROOT, python
from tests.support.brokers import isolated_settings

PROJECT = "tests.contrib.django_project"


class NoteSession(Message):
    number: int


def environment(url, options=None, **settings):
    """`options` are those of the database."""
    return {
        "DJANGO_SETTINGS_MODULE": f"{PROJECT}.settings",
        "DEPOT_DATABASE": url,
        "DEPOT_OPTIONS": json.dumps(options or {}),
        "DEPOT_SETTINGS": json.dumps(settings),
    }


class Depot:
    def __init__(self, url, options, celery, start_worker):
        settings = {f"CELERY_{name.upper()}": value for name, value in celery.items()}
        self.env, self._start_worker = environment(url, options, **settings), start_worker
        python("-m", "django", "migrate", "--run-syncdb", "--skip-checks", env=self.env)
        self.app = Celery(set_as_current=False, changes={**celery, "sagas_database_url": url})
        self.sagas, self.engine = Sagas(self.app), sa.create_engine(url, poolclass=sa.NullPool)

    def worker(self, **options):
        return self._start_worker(PROJECT, env=self.env, cwd=ROOT, **options)

    def run(self, script):
        """What the script printed, in a process that has Django's `connection` and `sagas`."""
        start = "import django; django.setup(); from django.db import connection\n"
        start += f"from {PROJECT}.depot.sagas import *\n"
        return python("-c", start + textwrap.dedent(script), env=self.env)

    def sql(self, query):
        with self.engine.connect() as connection:
            return connection.exec_driver_sql(query).scalars().all()

    def close(self):
        self.sagas.close()
        self.app.close()


@pytest.fixture
def depot(any_broker_url, new_endpoint, new_database, saga_worker):
    """`depot(url, options, **celery_settings)` is migrated. Its workers end before its database."""
    with ExitStack() as stack:

        def make(url, options=None, **settings):
            celery = isolated_settings(any_broker_url, new_endpoint(any_broker_url)) | settings
            return stack.enter_context(closing(Depot(url, options, celery, saga_worker)))

        yield make
