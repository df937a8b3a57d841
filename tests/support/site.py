"""One endpoint under test: a client in this process, and real workers and commands beside it."""

import json
import os
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path

import sqlalchemy as sa

from celery_sagas.store import schema, tables
from celery_sagas.testing.waiting import wait_until
from celery_sagas.testing.workers import LocalWorker
from tests.support.brokers import fresh_endpoint, isolated_settings
from tests.support.building import SITE_VARIABLE, build
from tests.support.progress import progress_in

ROOT = Path(__file__).parents[2]
APP = "tests.support.app:app"

#: Sites that are open now, whatever their fixture's scope: a failed test shows their logs.
open_sites = []


class Site:
    def __init__(self, module, settings):
        self.module, self.settings = module, settings
        self.endpoint = settings["sagas_endpoint"]
        self.satellite = f"{self.endpoint}.SagaTimeouts"
        self.broker_url = settings["broker_url"]
        self.database_url = settings["sagas_database_url"]
        self.app, self.sagas = build(module, settings)
        self.engine = sa.create_engine(self.database_url, pool_pre_ping=True)
        self.workers = []

    def env(self, **settings):
        """What a subprocess needs for `-A tests.support.app:app` to be this site."""
        site = {"module": self.module, "settings": {**self.settings, **settings}}
        return {SITE_VARIABLE: json.dumps(site)}

    def worker(self, *, app=None, wait=True, env=None, settings=None, cwd=ROOT, **options):
        """Start a worker, as a pytest-celery node. `app` names another app to give our settings."""
        from celery_sagas.testing.nodes import WorkerNode

        settings = settings or {}
        process = LocalWorker(
            app or APP,
            settings={**self.settings, **settings} if app else None,
            env={**self.env(**settings), **(env or {})},
            cwd=cwd,
            **options,
        )
        node = WorkerNode(process, self.app)
        self.workers.append(node)
        process.start(wait=wait)
        return node

    def command(self, *args):
        return [sys.executable, "-m", "celery", "-A", APP, "sagas", *args]

    def cli(self, *args, **settings):
        """Run `celery -A ... sagas ARGS` to its end."""
        return subprocess.run(
            self.command(*args),
            env={**os.environ, **self.env(**settings)},
            cwd=ROOT,
            capture_output=True,
            text=True,
            timeout=120,
        )

    def sql(self, statement, **parameters):
        with self.engine.begin() as connection:
            result = connection.execute(sa.text(statement), parameters)
            return result.all() if result.returns_rows else None

    def wait_until(self, condition, what="", **options):
        __tracebackhide__ = True
        options.setdefault("progress", lambda: progress_in(self.engine))
        return wait_until(condition, what, sagas=self.sagas, workers=self.workers, **options)

    def close(self):
        for worker in self.workers:
            worker.teardown()
        if close := getattr(self.sagas, "close", None):
            close()
        self.app.close()
        self.engine.dispose()


@contextmanager
def deployed(module, database_url, broker_url, *, migrate=True, **settings):
    """A Site with an endpoint name of its own. In a setting, "{endpoint}" stands for that name."""
    with ExitStack() as stack:
        name = settings.get("sagas_endpoint") or stack.enter_context(fresh_endpoint(broker_url))
        base = {**isolated_settings(broker_url, name), "sagas_database_url": database_url}
        given = json.loads(json.dumps(settings).replace("{endpoint}", name))
        options = "broker_transport_options"
        given[options] = {**base.get(options, {}), **given.get(options, {})}
        site = Site(module, {**base, **given})
        stack.callback(site.close)
        open_sites.append(site)
        stack.callback(open_sites.remove, site)
        if migrate:
            create_tables(site.engine)
        yield site


def create_tables(engine):
    """Make the tables that the migrations would, in a third of their time."""
    with engine.begin() as connection:
        if sa.inspect(connection).has_table(tables.VERSION_TABLE):
            return
        tables.metadata.create_all(connection, checkfirst=False)
        version = sa.Table(tables.VERSION_TABLE, sa.MetaData(), sa.Column("version_num", sa.Text))
        version.create(connection)
        connection.execute(version.insert().values(version_num=schema.REVISION))
