"""Finding the endpoint that a command is about."""

from __future__ import annotations

import getpass
import os
import socket
from collections.abc import Mapping
from functools import partial
from typing import Any, TypeVar

import click

from celery_sagas.admin.cli.options import typed_time
from celery_sagas.admin.cli.output import remark
from celery_sagas.admin.operations import Operations
from celery_sagas.api.errors import ConfigurationError
from celery_sagas.endpoint import Sagas, sagas_of
from celery_sagas.instances.models import Instance
from celery_sagas.operations.filters import Filter
from celery_sagas.operations.names import Names, simplified
from celery_sagas.store import schema

_F = TypeVar("_F", bound=Filter)
_FOUND = "celery_sagas.sagas"


def current_sagas() -> Sagas:
    """The `Sagas` given as the context's object, or else that of Celery's `-A` app."""
    context = click.get_current_context()
    if _FOUND not in context.meta:
        context.meta[_FOUND] = _find(context.obj)
    sagas: Sagas = context.meta[_FOUND]
    return sagas


def current_operations(actor: str | None = None) -> Operations:
    sagas = current_sagas()
    schema.check(sagas._parts.runtime.database)
    return Operations(sagas, actor=actor or f"{_login()}@{socket.gethostname()}")


def typed_filter(operations: Operations, model: type[_F], given: Mapping[str, Any]) -> _F:
    """Make a filter of the options that `options.filters` added."""
    note_unknown_saga(given.get("saga"))
    return model.typed(given, partial(typed_time, zone=given["zone"], now=operations.now()))


def note_unknown_saga(name: str | None) -> None:
    """Remark on a saga type that is not registered. It is no error, as rows outlive a class."""
    registry = current_sagas()._parts.registry
    if (names := Names(registry).sagas(name)) and registry.saga(names[0]) is None:
        remark(Names(registry).no_such_saga(name))


def named_saga(operations: Operations, saga: str, key: str | None) -> Instance:
    """For the arguments SAGA KEY, or ID."""
    if key is None and simplified(saga) in map(simplified, operations.sagas.types()):
        command = click.get_current_context().info_name
        raise click.UsageError(f"Give the key too: sagas {command} {saga} KEY")
    return operations.sagas.find(saga, key)


def _find(given: Any) -> Sagas:
    # As a worker does: these modules may create the Sagas object, or register with it.
    given.app.loader.import_default_modules()
    sagas = given if isinstance(given, Sagas) else sagas_of(given.app)
    if sagas is None:
        raise ConfigurationError(
            "This Celery app has no sagas. Name the app that has, as in celery -A proj sagas ..., "
            'and give it Sagas(app) or imports = ["celery_sagas.plugin"].'
        )
    return sagas


def _login() -> str:
    try:
        return os.environ.get("SUDO_USER") or getpass.getuser()
    except (KeyError, OSError):  # A container's user often has a number and no name.
        return f"uid {os.getuid()}"
