"""Typed values keep the keys under which releases have stored them."""

from datetime import datetime, timezone

import pytest

from celery_sagas.engine.meta import CallMeta, MessageMeta, SagaMeta, TaskMeta

NOON = datetime(2030, 1, 1, 12, tzinfo=timezone.utc)
OUTGOING = {
    "kind": "envelope",
    "destination": "shop",
    "meta": {"expires": NOON.isoformat()},
    "job": {"limit": "crm", "share": "acme"},
}


@pytest.mark.parametrize(
    ("cls", "stored", "path", "expected"),
    [
        (MessageMeta, {"expires": NOON.isoformat()}, "expires", NOON),
        (MessageMeta, {"reply_to": None}, "reply_to", None),
        (MessageMeta, {}, "reply_to", {}),
        (MessageMeta, {"kept": "an id"}, "set_aside_for", "an id"),
        (MessageMeta, {"call": "c", "attempt": 2, "deadline": True}, "outcome.is_deadline", True),
        (MessageMeta, {"call": "c", "attempt": 2, "job": "j"}, "outgoing", None),
        (MessageMeta, OUTGOING, "outgoing.meta.expires", NOON),
        (MessageMeta, OUTGOING, "outcome", None),
        (SagaMeta, {"by:tenant": 7, "calls": True}, "lookups", {"tenant": 7}),
        (SagaMeta, {"doubts": True}, "has_unknown_outcomes", True),
        (SagaMeta, {"failure": {"entry": "e", "is_unknown": True}}, "failure.entry", "e"),
        (CallMeta, {"calls_before": 0}, "calls_before", 0),
        (CallMeta, {"limit": "crm"}, "place", {"limit": "crm", "share": ""}),
        (TaskMeta, {"outcome": {"call": "c", "attempt": 1}}, "outcome.call", "c"),
    ],
)
def test_a_stored_value_is_read_and_written_back_unchanged(cls, stored, path, expected):
    value = meta = cls.load(stored)
    for name in path.split("."):
        value = getattr(value, name)

    assert value == expected
    assert meta.dump() == stored
