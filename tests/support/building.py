"""A Site's app. Every worker imports this, so it must not import pytest, which is slow."""

import importlib

from celery import Celery

SITE_VARIABLE = "SAGAS_TEST_SITE"


def build(module, settings):
    """The app that the test and its workers each build for themselves.

    A module with `register(sagas)` or `register(sagas, app)` adds its own sagas, handlers and
    tasks. Any other goes into `sagas_modules`.
    """
    from celery_sagas import Sagas

    register = getattr(importlib.import_module(module), "register", None)
    app = Celery(settings["sagas_endpoint"], set_as_current=False)
    app.conf.update(settings if register else {"sagas_modules": [module], **settings})
    sagas = Sagas(app)
    if register:
        register(*(sagas, app)[: register.__code__.co_argcount])
    return app, sagas
