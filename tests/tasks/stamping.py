"""Apps and base classes that stamp each task with the caller's tenant."""

import uuid
from contextlib import contextmanager
from contextvars import ContextVar

from celery import Celery, Task

tenant = ContextVar("tenant", default="public")


@contextmanager
def as_tenant(name):
    token = tenant.set(name)
    try:
        yield
    finally:
        tenant.reset(token)


def stamped(options):
    return options | {"headers": (options.get("headers") or {}) | {"tenant": tenant.get()}}


def base_that(change):
    """A base class whose `apply_async` is `change(publish, args, kwargs, options)`."""

    class Base(Task):
        def apply_async(self, args=None, kwargs=None, **options):
            return change(super().apply_async, args, kwargs, options)

    return Base


Stamping = base_that(lambda publish, a, k, options: publish(a, k, **stamped(options)))


class StampingApp(Celery):
    def send_task(self, *args, **options):
        return super().send_task(*args, **stamped(options))


def make_app(cls=Celery, base=None, **config):
    app = cls("shop", task_cls=base, set_as_current=False)
    usual = {"broker_url": "memory://", "result_backend": "cache+memory://"}
    app.conf.update(usual | {"task_default_queue": uuid.uuid4().hex} | config)
    for name in "abc":
        app.task(name=name, shared=False, lazy=False)(anything)
    return app


def anything(*args, **kwargs): ...


def received(app, queue=None):
    with app.connection_for_write() as connection:
        simple = connection.SimpleQueue(queue or app.conf.task_default_queue, no_ack=True)
        return [simple.get(timeout=1) for _ in range(simple.qsize())]


Dropping = base_that(lambda publish, a, k, o: None if "again" in a else publish(a, k, **o))
