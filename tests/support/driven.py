"""An endpoint on a real database that a test drives by hand, with a clock that it can move."""

import json
from contextlib import contextmanager
from datetime import timedelta

import sqlalchemy as sa
from celery import Celery

from celery_sagas import Sagas
from celery_sagas.api.times import utc_now
from celery_sagas.store.tables import metadata
from celery_sagas.worker.dispatcher import Dispatcher
from tests.support.clocks import Stopwatch
from tests.support.servers import DATABASES, fresh_database, unique_name


class RecordingPublisher:
    def __init__(self):
        self.published = []
        self.wakes = 0
        self.rings = []

    def wake(self, outbox=False):
        self.wakes += 1

    def wake_at(self, deadline):
        pass

    def ring(self, hashes):
        self.rings.append(hashes)

    def listen(self, hear):
        return False

    def connect(self):
        pass

    def publish(self, row):
        self.published.append(row)

    def close(self):
        pass


class Driven:
    def __init__(self, url, *code, endpoint=None, **settings):
        app = Celery(endpoint or unique_name(), set_as_current=False)
        app.conf.update({f"sagas_{name}": value for name, value in settings.items()})
        engine = url if isinstance(url, sa.Engine) else None
        app.conf.sagas_database_url = None if engine else url
        self.sagas = Sagas(app, engine=engine)
        for each in code:
            (self.sagas.register if isinstance(each, type) else self.sagas.handler)(each)
        self.now = utc_now()
        self.runtime = self.sagas._parts.runtime
        self.runtime.clock = lambda: self.now
        self.stopwatch = self.runtime.stopwatch = Stopwatch()
        self.publisher = self.runtime.publisher = RecordingPublisher()
        self.dispatcher = Dispatcher(self.runtime)
        self.endpoint = self.sagas.settings.endpoint

    @property
    def engine(self):
        """With the connection that the endpoint last used in its pool."""
        self.runtime.database.return_kept()
        return self.runtime.database.engine

    def __getattr__(self, name):
        return getattr(self.sagas, name)

    def send(self, *messages, **options):
        """Each is stored a moment after the last."""
        for message in messages:
            self.now += timedelta(microseconds=1)
            message_id = self.sagas.send(message, **options)
        return message_id

    def run(self, *messages, **options):
        """Send, then do all that is due."""
        message_id = self.send(*messages, **options) if messages else None
        for _ in range(1000):
            wakes = self.publisher.wakes
            more = self.sagas._parts.loop.step() | self.dispatcher.tick()
            if not more and self.publisher.wakes == wakes:
                return message_id
        raise AssertionError("The endpoint never came to rest.")

    def advance(self, seconds=0, **units):
        self.now += timedelta(seconds=seconds, **units)
        self.run()

    def batch(self, *messages):
        """Handle the messages in one claim, of which none is handed back for lack of time."""
        self.sagas._parts.loop.pace.seconds_each = 0.0
        self.send(*messages)
        with self.stopwatch.running(False):
            self.sagas._parts.loop.step()

    def rows(self, name):
        table = metadata.tables[f"celery_sagas_{name}"]
        with self.engine.connect() as connection:
            return connection.execute(
                sa.select(table).where(table.c.endpoint == self.endpoint)
            ).all()

    def reports(self):
        """The published reports, as (name, body)."""
        queue = self.sagas.settings.report_queue
        return [
            (r.type, json.loads(r.body)) for r in self.publisher.published if r.destination == queue
        ]

    def report_names(self):
        return [name.removeprefix("SagaTimeout") for name, _ in self.reports()]

    def sql(self, statement, **parameters):
        with self.engine.begin() as connection:
            result = connection.execute(sa.text(statement), parameters)
            return result.scalars().all() if result.returns_rows else None


@contextmanager
def migrated_database(kind, folder):
    """`kind` is a database, or one of PostgreSQL's other drivers."""
    with fresh_database(kind if kind in DATABASES else "postgresql", folder) as url:
        if kind not in DATABASES:
            url = sa.make_url(url).set(drivername=f"postgresql+{kind}").render_as_string(False)
        driven = Driven(url)
        driven.sagas.migrate()
        driven.sagas.close()
        yield url
