"""Starting an instance, and stopping a start that no worker has reached yet."""

from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import replace

import sqlalchemy as sa

from celery_sagas.api.definition import SagaDefinition
from celery_sagas.api.errors import subclasses
from celery_sagas.api.ids import new_id
from celery_sagas.engine import asks, lanes, reports
from celery_sagas.engine.draft import Draft
from celery_sagas.engine.effects import EndJob, Finish, Post, Start
from celery_sagas.engine.meta import MessageMeta, SagaMeta
from celery_sagas.engine.route import Received, Routed, receiver_name, route
from celery_sagas.engine.rows import Address, MessageRow, StoredMessage, TaskRow
from celery_sagas.engine.sender import as_message
from celery_sagas.engine.task_context import context_in
from celery_sagas.messages.mailbox import list_accepted
from celery_sagas.store.dialects.base import Part, columns_of, rows_as
from celery_sagas.store.sql import ENDPOINT, among, belongs_here, using
from celery_sagas.store.store import Store
from celery_sagas.store.tables import messages

_PRECEDENCE = ("live", "aborting", "completed", "new")


def start(draft: Draft, address: Address, row: MessageRow) -> None:
    saga, meta = draft.sagas[address], row.meta
    saga_id = saga.id if saga.status == "new" else new_id()
    if parent := meta.parent:
        here = draft.setup.settings.endpoint
        child = {"endpoint": here, **address.instance(saga_id)}
        notice = {"call": parent["call"], "attempt": parent["attempt"], "child": child}
        started = reports.control(parent, reports.CHILD_STARTED, notice)
        draft.add(reports.addressed(started, parent, here, address))
    origin = SagaMeta(meta.reply_to, parent, context_in(row.headers), mail=meta.mail)
    if meta.ask:
        origin = replace(origin, job=meta.ask.get("job"), holder=meta.ask.get("holder"))
    draft.add(Start(address, saga_id, origin))
    asks.follow(draft, meta.ask, address)


def stored_at(draft: Draft, addresses: Sequence[Address]) -> Address:
    """Return the address, among those of a saga's names, at which the key's instance is stored."""
    if len(addresses) == 1:
        return addresses[0]
    return min(addresses, key=lambda each: _PRECEDENCE.index(draft.sagas[each].status))


def is_unwanted(draft: Draft, row: MessageRow) -> bool:
    """Whether it would start a child whose parent, at this endpoint, has cancelled the call."""
    parent = row.meta.parent
    if not parent or parent["endpoint"] != draft.setup.settings.endpoint:
        return False
    call = draft.find_call(parent["saga_id"], parent["call"])
    return call is not None and call.status == "running" and call.meta.is_disowned


def start_types(saga: SagaDefinition) -> frozenset[str]:
    classes = (cls for cls, each in saga.handlers.items() if each.mark.role == "starts")
    return frozenset(
        n for cls in classes for each in subclasses(cls) for n in each.__stored_names__
    )


def lock_waiting(draft: Draft, store: Store, saga: SagaDefinition, key: str) -> list[Routed]:
    """The stored messages that would start that instance, oldest first."""
    search, found = StartSearch(store.sql), {}
    for row in search.candidates(start_types(saga), key):
        with suppress(Exception):  # It has no key, and is on its way to the failed list.
            routed = route(draft.setup.registry, row)
            if _place_in(routed, Address(saga.name, key)) is not None:
                found[row.seq] = routed
    return [found[seq] for seq in search.lock(list(found))]


def forestall(
    draft: Draft, address: Address, waiting: list[Routed], unplaced: list[TaskRow], how: str
) -> None:
    """Start the instance with no code run, for the caller to end. Other starts are listed.

    The ``unplaced`` starts still wait for their limit, and so are not messages yet.
    """
    rows = [*(each.row for each in waiting), *map(as_message, unplaced)]
    first = rows[0]
    start(draft, address, first)
    draft.extend(EndJob(job.id) for job in unplaced)
    for routed in waiting:
        row: MessageRow = routed.row
        place = _place_in(routed, address) or 0
        draft.add(Finish(routed.row))
        if len(routed.inputs) > 1:
            skipped = {receiver_name(place, routed.inputs[place]): f"It was {how}."}
            meta = replace(row.meta, rejections={**row.meta.rejections, **skipped})
            rest = MessageRow(row.message_id, row.kind, row.type, row.body, row.headers, meta)
            rest.ordered_at, rest.available_at = row.ordered_at, row.available_at
            draft.add(Post(rest))
    why = f"was not handled: {address.saga_type} {address.key!r} was {how} before it started."
    for row in rows:
        is_duplicate = (row.type, row.body) == (first.type, first.body) and _is_plain(row)
        if row is first or is_duplicate:
            if not asks.follow(draft, row.meta.ask, address):
                asks.fail(draft, row.meta.ask, why)
        else:
            list_accepted(draft, row.share_for(address), f"{row.type} {why}")


def _is_plain(row: MessageRow) -> bool:
    """Return whether nobody but a handle waits for the message."""
    ask = row.meta.ask
    return row.meta == MessageMeta(ask=ask if ask and "starts" in ask else None)


def _place_in(routed: Routed, address: Address) -> int | None:
    for place, each in enumerate(routed.inputs):
        starts = isinstance(each, Received) and each.blank and each.handler.mark.role == "starts"
        if starts and address in getattr(each, "addresses", ()):
            return place
    return None


_m = messages.c
_LOCK = sa.select(_m.seq).where(among(_m.seq, "seqs"), _m.failed_at.is_(None))
_LOCK = using(_LOCK.order_by(_m.ordered_at, _m.seq).with_for_update(), messages)
_HINTED = sa.select(_m.key_hash, _m.type, _m.message_id).where(
    among(_m.key_hash, "hashes"), among(_m.type, "types"), _m.failed_at.is_(None)
)
_HINTED = using(_HINTED.where(belongs_here(messages)), messages, "messages_key_hash")


class StartSearch(Part):
    def hinted(self, types: Collection[str], keys: Collection[str]) -> list[tuple[str, str, str]]:
        """Find the key, type and id of each unhandled message that its sender marked as theirs."""
        by_hash = {lanes.hash_of(key): key for key in keys}
        found = self._sql.ask(_HINTED, hashes=list(by_hash), types=list(types)) if keys else ()
        return [(by_hash[hashed], name, id) for hashed, name, id in found]

    def candidates(self, types: Collection[str], key: str) -> list[StoredMessage]:
        """The unfinished messages of those types that are not known to be for another key."""
        unknown = _m.key.is_(None) & _m.key_hash.is_(None)
        select = sa.select(*columns_of(messages, StoredMessage)).where(
            _m.endpoint == ENDPOINT,
            _m.available_at.is_not(None),
            _m.type.in_(sorted(types)),
            sa.or_(_m.key == key, _m.key_hash == lanes.hash_of(key), unknown),
        )
        return rows_as(StoredMessage, self._sql.execute(select))

    def lock(self, seqs: list[int]) -> list[int]:
        """Lock those that are still unfinished, and return them oldest first."""
        return [seq for (seq,) in self._sql.ask(_LOCK, seqs=seqs)] if seqs else []
