"""What a worker checks and arranges before it serves an endpoint."""

import sys
from functools import partial
from types import ModuleType
from typing import Any

import billiard  # type: ignore[import-untyped]

from celery_sagas.api.errors import ConfigurationError, SagasError, subclasses, suggestion
from celery_sagas.api.message import Message
from celery_sagas.broker import sqs
from celery_sagas.engine.recovery import logger, summary
from celery_sagas.lookups import indexing
from celery_sagas.runtime import Runtime
from celery_sagas.store import schema
from celery_sagas.store.faults import fault_of

# Failures to connect that waiting will not cure.
_MISCONFIGURED = ("authentication failed", "does not exist", "no password", "unable to open")


def check_worker(app: Any, runtime: Runtime) -> None:
    _check_routes(runtime)
    sqs.check_queues(app, runtime.settings)
    if not {"json", "application/json"} & set(app.conf.accept_content):
        logger.warning(
            'accept_content lacks "json", so messages from other endpoints and the outcomes of '
            "ctx.call will go to the failed list."
        )
    if shorten := runtime.settings.shorten:
        rules = ", ".join(f"{name} to {seconds:g} s" for name, seconds in shorten.items())
        logger.warning("sagas_shorten is set, which is only for tests. It shortens %s.", rules)
    _check_database(runtime)


def include_app_module(worker: Any) -> None:
    """Make pool processes that are spawned, not forked, import the app and so have our tasks.

    Celery has them import only the modules that define tasks, and the app's may define none.
    """
    if billiard.get_start_method() == getattr(worker, "pool_start_method", "fork") == "fork":
        return
    app = worker.app
    holders = [
        name
        for name, module in list(sys.modules.items())
        if type(module) is ModuleType and any(each is app for each in list(vars(module).values()))
    ]
    app.conf.include = (*app.conf.include, *holders)


def _check_routes(runtime: Runtime) -> None:
    known = {name for cls in subclasses(Message) for name in cls.__stored_names__}
    for setting in ("routes", "shorten"):
        for name in set(getattr(runtime.settings, setting)) - known:
            # It may be a class that only web processes import, so only a near miss is an error.
            if guess := suggestion(name, known, cutoff=0.85):
                raise ConfigurationError(
                    f'sagas_{setting} names no known message: "{name}".{guess}'
                )
            if setting == "routes":
                logger.warning('sagas_routes names "%s", a message that this worker lacks.', name)


def _check_database(runtime: Runtime) -> None:
    try:
        with runtime.database.outside_pool():
            schema.check(runtime.database)
            runtime.transact(partial(indexing.forget_undeclared, runtime))
    except SagasError:
        raise
    except Exception as error:
        problem = summary(error)
        if fault_of(error) is None or any(words in problem for words in _MISCONFIGURED):
            raise ConfigurationError(f"The sagas' database cannot be used. {problem}") from None
        logger.warning("The sagas' database is down, and the worker will wait for it. %s", problem)
