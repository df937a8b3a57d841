"""Keeping a forked child off its parent's connections, with or without Celery's Django fix-up."""

import os
import weakref
from functools import cache
from typing import Any

from django import db
from django.db.backends.signals import connection_created

_opened: weakref.WeakSet[Any] = weakref.WeakSet()
# What was open at the fork. The child keeps it for ever: some drivers say goodbye to the server
# when they are collected, which would end the parent's session.
_at_fork: list[Any] = []
_inherited: list[Any] = []


@cache
def protect_connections() -> None:
    connection_created.connect(_note)
    _opened.update(db.connections.all(initialized_only=True))
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=_before, after_in_parent=_at_fork.clear, after_in_child=_child)


def _note(connection: Any, **_: Any) -> None:
    _opened.add(connection)


def _before() -> None:
    for django in db.connections.all(initialized_only=True):
        # SQLite keeps its file locks in process memory, so a child would believe that it has them.
        if django.vendor == "sqlite" and not django.in_atomic_block:
            django.close()
    _at_fork[:] = [each.connection for each in list(_opened)]


def _child() -> None:
    _inherited.extend(_at_fork)
    for django in db.connections.all(initialized_only=True):
        if django.vendor != "sqlite" and not django.in_atomic_block:
            _inherited.append(django.connection)
            django.connection = None
        pools = getattr(django, "_connection_pools", {})
        _inherited.extend(pools.values())
        pools.clear()
