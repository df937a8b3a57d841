"""Keeping Alembic's autogenerate from dropping our tables, with no change to an ``env.py``.

Every import of ``celery_sagas`` loads this module, so it imports nothing slow until it has to.
"""

import logging
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

# Alembic's usual logging configuration shows this name, next to its own "Detected removed table".
_logger = logging.getLogger("alembic.autogenerate.celery_sagas")


def protect_tables() -> None:
    """Add our comparator to Alembic, now or once the program imports Alembic."""
    if sys.modules.get("alembic"):
        _add_comparator()
    else:
        sys.meta_path.insert(0, _AlembicImport())


class _AlembicImport:
    """Finds Alembic as the other finders would, and adds the comparator after it has loaded."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != "alembic":
            return None
        others = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec = next(filter(None, (each.find_spec(name, path, target) for each in others)), None)
        if spec and spec.loader:
            spec.loader = _Loader(spec.loader)  # type: ignore[assignment]
        return spec


class _Loader:
    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        _add_comparator()


def _add_comparator() -> None:
    from alembic import util
    from alembic.autogenerate import comparators

    # It must run after Alembic's own. Before 1.18, comparators run in the order they were added.
    priorities = getattr(util, "DispatchPriority", None)
    last: dict[str, Any] = {"priority": priorities.LAST} if priorities else {}
    comparators.dispatch_for("schema", **last)(_keep_our_tables)


def _keep_our_tables(context: Any, upgrade: Any, schemas: object) -> None:
    """Take out the operations that drop one of our tables, or the indexes of that table."""
    from alembic.operations.ops import DropTableOp, ModifyTableOps

    from celery_sagas.contrib.alembic import include_name

    ours = {
        (each.schema, each.table_name)
        for each in upgrade.ops
        if isinstance(each, DropTableOp) and not include_name(each.table_name, "table")
    }
    if ours:
        upgrade.ops[:] = [
            each
            for each in upgrade.ops
            if not isinstance(each, DropTableOp | ModifyTableOps)
            or (each.schema, each.table_name) not in ours
        ]
        _logger.info("The %d tables of celery-sagas are kept, and not removed.", len(ours))
