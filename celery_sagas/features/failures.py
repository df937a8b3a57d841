"""A workflow that has failed. Its inputs wait until its entry leaves the failed list."""

from collections.abc import Container

from celery_sagas.core.draft import Draft
from celery_sagas.core.effects import Amend, Open
from celery_sagas.core.rows import Address


def forget(draft: Draft, address: Address, entries: Container[str]) -> None:
    """Let a locked workflow go on, if one of these entries of the failed list had stopped it."""
    saga = draft.sagas.get(address)
    if saga and saga.failed_at and saga.meta["failure"]["entry"] in entries:
        meta = {name: value for name, value in saga.meta.items() if name != "failure"}
        draft.extend([Amend(address, {"failed_at": None, "meta": meta}), Open(address)])
