"""One instance's rows as a JSON document, which a harness can load."""

import json
from base64 import b64decode, b64encode
from dataclasses import dataclass
from datetime import datetime
from typing import Any

import sqlalchemy as sa

from celery_sagas.api.errors import InvalidArgument
from celery_sagas.calls.statements import CallRows
from celery_sagas.engine.draft import Draft
from celery_sagas.engine.meta import Meta
from celery_sagas.engine.route import Received, intended
from celery_sagas.engine.rows import (
    Address,
    CallRow,
    MailRow,
    PageRow,
    SagaRow,
    StoredMessage,
    TaskRow,
    TimeoutRow,
)
from celery_sagas.instances.erasing import ErasureSearch
from celery_sagas.messages.mailbox import stored_rows
from celery_sagas.store import tables
from celery_sagas.store.columns import MetaJson, UtcTime
from celery_sagas.store.store import Store
from celery_sagas.tasks.statements import TaskRows

_FORMAT = 3
_CALL_STATUSES = ("running", "parked", "given_up", "succeeded", "undoing", "undo_parked")
# Each is a field of an ``Export``, and the name of its rows' table.
_ROWS: dict[str, Any] = {
    "sagas": SagaRow,
    "pages": PageRow,
    "mail": MailRow,
    "timeouts": TimeoutRow,
    "calls": CallRow,
    "tasks": TaskRow,
    "messages": StoredMessage,
}


@dataclass
class Export:
    at: datetime
    sagas: list[SagaRow]
    pages: list[PageRow]
    mail: list[MailRow]
    timeouts: list[TimeoutRow]
    calls: list[CallRow]
    tasks: list[TaskRow]
    messages: list[StoredMessage]

    @classmethod
    def of(cls, draft: Draft, store: Store, address: Address) -> "Export":
        """Read the rows of a locked saga."""
        saga = draft.sagas[address]
        calls = CallRows(store.sql).of_saga(saga.id, _CALL_STATUSES, None)
        # Before the messages, so that the outcome of a task that has ended is among those.
        jobs = TaskRows(store.sql).get([call.job_id for call in calls if call.job_id])
        nearby = ErasureSearch(store.sql).messages(address.key)
        return cls(
            draft.now,
            [saga],
            store.pages(saga.id, 0) if saga.meta.has_pages else [],
            list(stored_rows(draft, address, None, 0)),
            draft.timeouts_of(saga, None),
            calls,
            jobs,
            sorted((e for e in nearby if _is_for(draft, e, address)), key=lambda row: row.seq),
        )

    def dump(self) -> bytes:
        rows = {name: [vars(row) for row in getattr(self, name)] for name in _ROWS}
        document = {"celery_sagas_format": _FORMAT, "at": self.at, **rows}
        return json.dumps(document, default=_as_json, indent=1).encode()

    @classmethod
    def load(cls, data: bytes) -> "Export":
        try:
            document = json.loads(data)
            if (found := document["celery_sagas_format"]) == _FORMAT:
                rows = {name: [_row(name, each) for each in document[name]] for name in _ROWS}
                return cls(datetime.fromisoformat(document["at"]), **rows)
        except (ValueError, LookupError, TypeError, AttributeError):
            raise InvalidArgument(
                "These are not the bytes of an export. Give what instances.export returned, or "
                "the content of the file that sagas export wrote."
            ) from None
        raise InvalidArgument(f"The export has format {found!r:.20}, and this code has {_FORMAT}.")


def _is_for(draft: Draft, row: StoredMessage, address: Address) -> bool:
    inputs = () if row.address else intended(draft.setup.registry, row)
    routed = (at for each in inputs if isinstance(each, Received) for at in each.addresses)
    return address in (*row.sagas, *routed)


def _as_json(value: Meta | bytes | datetime) -> Any:
    if isinstance(value, Meta):
        return value.dump()
    return value.isoformat() if isinstance(value, datetime) else b64encode(value).decode()


def _row(name: str, stored: dict[str, Any]) -> Any:
    columns = getattr(tables, name).c
    return _ROWS[name](**{k: _value(columns[k].type, v) for k, v in stored.items()})


def _value(kind: Any, stored: Any) -> Any:
    if stored is None:
        return None
    if isinstance(kind, MetaJson):
        return kind.holds.load(stored)
    if isinstance(kind, UtcTime):
        return datetime.fromisoformat(stored)
    return b64decode(stored) if isinstance(kind, sa.LargeBinary) else stored
