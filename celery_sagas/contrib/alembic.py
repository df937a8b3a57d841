"""Filters for your own Alembic ``env.py``, so that autogenerate does not read the saga tables."""

from typing import Any

from celery_sagas.admin.monitor.tables import PREFIX as MONITOR_PREFIX
from celery_sagas.store.tables import PREFIX

__all__ = ["include_name", "include_object"]


def include_name(name: str | None, type_: str, parent_names: Any = None) -> bool:
    """Hide the saga tables, and the monitor's, from autogenerate.

    Pass it as ``context.configure(include_name=...)``.
    """
    return not (type_ == "table" and (name or "").startswith((PREFIX, MONITOR_PREFIX)))


def include_object(
    item: Any, name: str | None, type_: str, reflected: bool = True, compare_to: Any = None
) -> bool:
    """Hide the saga tables. Pass it as ``context.configure(include_object=...)``."""
    return include_name(name, type_)
