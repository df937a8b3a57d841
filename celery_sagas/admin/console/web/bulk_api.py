"""Stored bulk changes in the JSON API."""

from flask import g
from pydantic import Field

from celery_sagas.admin.console.web.api import Api
from celery_sagas.admin.console.web.bulk_pages import Many, Previewed, bulk, work_on
from celery_sagas.admin.console.web.inputs import Paging
from celery_sagas.admin.console.web.outputs import Output
from celery_sagas.api.errors import ChangeRejected
from celery_sagas.api.ids import new_id
from celery_sagas.operations.bulk import LeftAlone
from celery_sagas.operations.bulk_statements import BulkRow
from celery_sagas.operations.filters import Filter
from celery_sagas.operations.paging import Page


class Progress(Output):
    id: str = Field(description="Of the stored change, whose totals are at /api/bulk/{id}.")
    changed: int = Field(description="By this request.")
    skipped: int
    done: bool


def progress_of(change: Many, confirmed: Previewed, filters: type[Filter]) -> Progress:
    """Start the change or, if this request was made before, go on with it."""
    # "+2h" must mean the same instant in the preview and in every request.
    g.typed_at = confirmed.as_of
    before = bulk().start(
        change.order(confirmed.as_of),
        # A time to come stands for no preview, and for whatever matches at each request.
        id=new_id() if confirmed.as_of > g.now else None,
        filters=change.model_dump(include=set(filters.model_fields), exclude_defaults=True),
        reason=confirmed.reason,
    )
    after = work_on(before.id)
    if after.status == "stopped":
        raise ChangeRejected("Stopped", f"Bulk change {after.id} was stopped. Preview a new one.")
    return Progress(
        id=after.id,
        changed=after.changed - before.changed,
        skipped=after.skipped - before.skipped,
        done=after.status == "done",
    )


def add_bulk_routes(api: Api) -> None:
    @api.route("GET", "/bulk", Page[BulkRow])
    def list_bulk(paging: Paging) -> object:
        """Bulk changes, newest first."""
        return bulk().list(**paging.model_dump())

    @api.route("GET", "/bulk/<id>", BulkRow, errors=(404,))
    def get_bulk(id: str) -> object:
        """A bulk change and its totals."""
        return bulk().get(id)

    @api.route("GET", "/bulk/<id>/left-alone", Page[LeftAlone], errors=(404,))
    def list_left_alone(id: str, paging: Paging) -> object:
        """What a bulk change did not change, and why."""
        return bulk().left_alone(id, **paging.model_dump())

    @api.route("POST", "/bulk/<id>/resume", BulkRow, errors=(404, 409))
    def resume_bulk(id: str) -> object:
        """Go on with a bulk change. Repeat the request while it is unfinished."""
        return work_on(id)

    @api.route("POST", "/bulk/<id>/stop", BulkRow, errors=(404,))
    def stop_bulk(id: str) -> object:
        """Give up what is left of a bulk change."""
        return bulk().stop(id)
