"""Answering a monitor that asks for one page of the endpoint's timeouts."""

import hashlib
from base64 import b64encode
from collections.abc import Iterable, Mapping
from itertools import accumulate
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError
from pydantic.alias_generators import to_pascal

from celery_sagas.api.errors import InvalidArgument, problems
from celery_sagas.api.ids import new_id
from celery_sagas.broker.reports import TYPE_HEADER, Reporter
from celery_sagas.engine.meta import TaskMeta
from celery_sagas.engine.recovery import logger, summary
from celery_sagas.engine.rows import OutboxRow, TimeoutRow
from celery_sagas.instances.erasure_notices import ErasureNotices
from celery_sagas.runtime import Runtime
from celery_sagas.store.store import Store
from celery_sagas.timeouts.search import paused
from celery_sagas.timeouts.statements import TimeoutRows

REQUEST = "celery_sagas.SnapshotRequest"
PAGE = "celery_sagas.SnapshotPage"
MOST_TIMEOUTS, MOST_ERASURES = 1000, 100
# How large a page may grow, and the largest payload that it carries. SQS takes less than others.
PAGE_BYTES, SMALL_PAGE_BYTES = 3 * 1024 * 1024, 64 * 1024
_ENTRY_BYTES = 500

_Id = Annotated[str, Field(max_length=255)]


class SnapshotRequest(BaseModel):
    """The body of a request. The protocol's page in the manual explains the fields."""

    model_config = ConfigDict(alias_generator=to_pascal, populate_by_name=True)

    request_id: _Id = Field(min_length=1)
    after: _Id = ""
    size: int = Field(MOST_TIMEOUTS, ge=1, le=MOST_TIMEOUTS)
    checksum: str | None = None
    stored_erasures: list[_Id] = Field([], max_length=MOST_ERASURES)

    def addressed_to(self, queue: str) -> OutboxRow:
        body = self.model_dump_json(by_alias=True).encode()
        # A new message id each time, since SQS drops a message that repeats one.
        headers = {TYPE_HEADER: REQUEST}
        return OutboxRow(new_id(), "raw", REQUEST, queue, body, headers, TaskMeta())


def is_request(headers: Mapping[str, str]) -> bool:
    return headers.get(TYPE_HEADER) == REQUEST


def checksum(timeouts: Iterable[tuple[str, str | None, bool]]) -> str:
    """Digest each timeout's id, its trigger id, which any change renews, and its being paused."""
    lines = (f"{id} {trigger_id} {int(is_paused)}\n" for id, trigger_id, is_paused in timeouts)
    return hashlib.sha256("".join(lines).encode()).hexdigest()


def answer(runtime: Runtime, body: bytes, most_bytes: int = PAGE_BYTES) -> None:
    """Publish the page that a request asks for. It skips the outbox, as the monitor asks again."""
    try:
        request = SnapshotRequest.model_validate_json(body)
    except ValidationError as error:
        cause = problems(error)
        raise InvalidArgument(f"The request for a snapshot is not valid. {cause}.") from None
    if not runtime.settings.report_timeouts:
        return
    with runtime.connect() as store:
        fields = _page(store, request, most_bytes)
    if request.stored_erasures:
        runtime.transact_in_worker(lambda s: ErasureNotices(s.sql).forget(request.stored_erasures))
    with runtime.connect() as store:
        fields["Erasures"] = [
            {
                "ErasureId": id,
                "SagaTypes": each.saga_types,
                "SagaId": each.saga_id,
                "CorrelationPropertyValue": each.key,
                "ChangedAt": each.at,
            }
            for id, each in ErasureNotices(store.sql).oldest(MOST_ERASURES).items()
        ]
    row = Reporter(runtime.settings).message(PAGE, fields)
    try:
        runtime.publisher.publish(row)
    except Exception as error:
        logger.warning("A page of a snapshot could not be published. %s", summary(error))


def _page(store: Store, request: SnapshotRequest, most_bytes: int) -> dict[str, Any]:
    read_at, rows = store.now(), TimeoutRows(store.sql)
    found = rows.outlines(request.after, request.size)
    stopped = paused(store.sql, [each.id for each in found])
    digest = checksum((each.id, each.trigger_id, each.id in stopped) for each in found)
    last = found[-1].id if len(found) == request.size else None
    timeouts = None
    if digest != request.checksum:
        totals = accumulate(each.size + _ENTRY_BYTES for each in found)
        fitting = found[: max(sum(total <= most_bytes for total in totals), 1)]
        last = fitting[-1].id if len(fitting) < len(found) else last
        whole = sorted(rows.get([each.id for each in fitting]), key=lambda row: row.id)
        timeouts = [_entry(row, row.id in stopped, most_bytes) for row in whole]
    return {
        "RequestId": request.request_id,
        "ChangedAt": read_at.isoformat(),
        "Count": len(found),
        "Checksum": digest,
        "Last": last,
        "Timeouts": timeouts,
    }


def _entry(row: TimeoutRow, is_paused: bool, most_bytes: int) -> dict[str, Any]:
    return {
        "SagaType": row.saga_type,
        "SagaId": row.saga_id,
        "CorrelationPropertyValue": row.key,
        "TimeoutId": row.id,
        "TimeoutType": row.type,
        "Version": row.version,
        "TriggerId": row.trigger_id,
        "DueTime": row.due_at.isoformat(),
        "PayloadContentType": row.content_type,
        "Payload": b64encode(row.payload).decode() if len(row.payload) <= most_bytes else None,
        "Name": row.name,
        "Cron": row.cron,
        "Zone": row.zone,
        "Paused": is_paused,
    }
