"""What the parts of the store share."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, TypeVar

import sqlalchemy as sa

if TYPE_CHECKING:
    from celery_sagas.store.store import Store

_R = TypeVar("_R")


class Part:
    def __init__(self, store: Store) -> None:
        self._store = store


def columns_of(table: sa.Table, row_class: Any) -> list[sa.Column[Any]]:
    return [table.c[field.name] for field in dataclasses.fields(row_class)]


def rows_as(row_class: type[_R], result: sa.Result[Any]) -> list[_R]:
    """The result of selecting ``columns_of`` the class, as objects of that class."""
    names: Iterable[str] = tuple(result.keys())
    return [row_class(**dict(zip(names, row, strict=True))) for row in result.all()]
