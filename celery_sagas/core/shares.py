"""One saga's part of a row, and the changes to ``meta`` that making one needs."""

from typing import Any

from celery_sagas.core.rows import Address, MessageRow

_ENGINES_OWN = ("timeout", "outcome", "control")


def share_of(row: MessageRow, address: Address) -> MessageRow:
    """A copy of the row for that saga alone, in the row's own place in time."""
    kind = row.kind if row.kind in _ENGINES_OWN else "share"
    meta = without(row.meta, "rejections", "kept", "sagas")
    share = MessageRow(row.message_id, kind, row.type, row.body, row.headers, meta, row.ordered_at)
    share.saga_type, share.key, share.saga_id, share.routed = *address, row.saga_id, True
    return share


def without(meta: dict[str, Any], *names: str) -> dict[str, Any]:
    return {name: value for name, value in meta.items() if name not in names}
