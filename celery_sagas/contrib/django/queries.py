"""Refusing queries, on every one of Django's databases, where code may have no direct effect."""

from collections.abc import Callable
from functools import cache
from typing import Any

from django import db
from django.db.backends.signals import connection_created

from celery_sagas.store.guard import check_sql_is_allowed


@cache
def watch_all() -> None:
    """Watch this thread's open connections, and every connection that opens from now on."""
    connection_created.connect(_watch)
    for connection in db.connections.all(initialized_only=True):
        _watch(connection)


def _watch(connection: Any, **_: Any) -> None:
    if _execute not in connection.execute_wrappers:
        # First, since a block of execute_wrapper() that is open now will remove the last.
        connection.execute_wrappers.insert(0, _execute)


def _execute(execute: Callable[..., Any], *arguments: Any) -> Any:
    check_sql_is_allowed()
    return execute(*arguments)
