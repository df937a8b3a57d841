"""Merging ``seen`` and ``answers`` into ``receipts``."""

import sqlalchemy as sa
from alembic import op

from celery_sagas.store.columns import Bytes, Name, Token, UtcTime
from celery_sagas.store.format_3.steps import (
    create_index,
    create_table,
    pages,
    replace_tables,
    required,
    size_of,
    table_of,
    verify,
)


def merge_into_receipts() -> None:
    create_table(
        "receipts",
        ["message_id", "kind", "endpoint"],
        required("message_id", Name()),
        required("kind", Token(16)),
        required("at", UtcTime),
        sa.Column("token", Token()),
        sa.Column("status", Token(16)),
        sa.Column("type", Name()),
        sa.Column("body", Bytes),
        sa.Column("saga_type", Name()),
        sa.Column("saga_key", Name()),
        sa.Column("saga_id", Token()),
    )
    create_index("receipts", "saga", "saga_key", having="saga_key")
    create_index("receipts", "at", "endpoint", "kind", "at")
    replace_tables(("seen", "answers"), "receipts", _copy)


def _copy() -> None:
    _copy_as("seen", "seen", {"at": "seen_at"})
    _copy_as("answer", "answers", {e: e for e in ("at", "token", "status", "type", "body")})
    verify("receipts", size_of("receipts", "body"), [size_of("seen"), size_of("answers", "body")])


def _copy_as(kind: str, name: str, columns: dict[str, str]) -> None:
    """Copy a table a page at a time. ``columns`` gives the old name for each new one."""
    old = table_of(name, endpoint=Token(), message_id=Name())
    names = ["kind", "endpoint", "message_id", *columns]
    rows = sa.select(sa.literal_column(f"'{kind}'"), *old.c, *map(sa.column, columns.values()))
    insert = sa.insert(table_of("receipts", **dict.fromkeys(names)))
    for endpoint in op.get_bind().scalars(sa.select(old.c.endpoint).distinct()).all():
        for page in pages(old.c.message_id, here := old.c.endpoint == endpoint):
            these = old.c.message_id.between(page[0].message_id, page[-1].message_id)
            op.get_bind().execute(insert.from_select(names, rows.where(here, these)))
