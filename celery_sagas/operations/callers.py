"""Doing work for application code, in whichever transaction it belongs to.

That is the running handler's, else the caller's, else one of our own.
"""

from collections.abc import Callable
from functools import partial
from typing import TypeVar, cast

from celery_sagas.api.saga import Saga
from celery_sagas.engine.draft import Draft
from celery_sagas.engine.effects import Effect, Post, Sent, SetStart
from celery_sagas.engine.rows import Address, AnswerRow, MessageRow
from celery_sagas.engine.sender import Sender
from celery_sagas.engine.writes import in_lane
from celery_sagas.operations import names
from celery_sagas.runtime import Runtime
from celery_sagas.store.store import Store

_T = TypeVar("_T")


def post(runtime: Runtime, session: object, compose: Callable[[Sender], _T]) -> _T:
    """Send something. It is all checked before any of it is stored."""
    if attempt := runtime.attempt():
        return compose(attempt.sender())
    effects: list[Effect] = []

    def drafted(work: Callable[[Draft], str]) -> str:
        return in_draft(runtime, session, lambda draft, _: work(draft))

    result = compose(Sender(runtime, effects.append, in_draft=drafted))
    match effects:
        case [Post(row, due=None, expires=None, once=False), Sent()] if row.key is None:
            _post_now(runtime, session, effects, row, [])
        case [SetStart(start), Post(row, due=None, expires=None, once=False), Sent()]:
            _post_now(runtime, session, effects, row, [start])
        case [_, *_]:
            in_draft(runtime, session, lambda draft, _: draft.extend(effects))
    return result


def in_draft(runtime: Runtime, session: object, work: Callable[[Draft, Store], _T]) -> _T:
    if attempt := runtime.attempt():
        return work(attempt.draft, cast(Store, attempt.draft.reader))
    database = runtime.database
    if database.has_caller(session):
        with database.join(session) as connection:
            result, written = runtime.drafting(work, runtime.store(connection, own=False))
        database.after_commit(session, partial(runtime.announce, written))
    else:
        result, written = runtime.transact(partial(runtime.drafting, work))
        runtime.announce(written)
    return result


def state(runtime: Runtime, cls: type[Saga], key: object) -> Saga | None:
    definition = names.definition_of(runtime.registry, cls)
    addresses = [Address(name, names.key_text(cls, key)) for name in definition.names]
    attempt = runtime.attempt()
    locked = attempt.draft.sagas if attempt else {}
    rows = [locked[each] for each in addresses if each in locked]
    with runtime.connect() as store:
        rows += store.sagas.read([each for each in addresses if each not in locked])
    stored = (definition.load(row.state, row.state_version) for row in rows if row.state)
    return next(stored, None)


def _post_now(
    runtime: Runtime,
    session: object,
    effects: list[Effect],
    row: MessageRow,
    starts: list[AnswerRow],
) -> None:
    """Store one ready message, which needs no draft. Alone, it needs no transaction either."""
    database = runtime.database

    def insert(store: Store) -> None:
        if starts:
            store.answers.set_starts(starts)
        store.messages.add_now(row, in_lane(row))

    def announce() -> None:
        runtime.listener.committed(effects)
        runtime.publisher.wake()

    if database.has_caller(session):
        with database.join(session) as connection:
            insert(runtime.store(connection, own=False))
        database.after_commit(session, announce)
    else:
        with runtime.at_once() if starts else runtime.connect() as store:
            store.sql.reuse_plans()
            insert(store)
        announce()
