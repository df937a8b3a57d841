"""``sagas.aio``: an endpoint's methods for async code.

Each one runs its synchronous twin: on an async session through SQLAlchemy's ``run_sync``, which
awaits every statement, and otherwise wherever ``Database.off_loop`` puts it.
"""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from datetime import datetime, tzinfo
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar, cast, overload

from celery_sagas.api import times
from celery_sagas.api.calls import RetryPolicy
from celery_sagas.api.cron import Crontab, Overlap
from celery_sagas.api.errors import InvalidArgument
from celery_sagas.api.handle import Handle
from celery_sagas.api.message import Message
from celery_sagas.api.saga import Saga
from celery_sagas.api.scopes import Signature
from celery_sagas.api.workflow import Workflow, WorkflowState
from celery_sagas.asking import Question

if TYPE_CHECKING:
    from sqlalchemy.ext.asyncio import AsyncConnection, AsyncSession, async_scoped_session

    from celery_sagas.runtime import Runtime

    AnySession = AsyncSession | AsyncConnection | async_scoped_session[Any]

_S = TypeVar("_S", bound=Saga)
_M = TypeVar("_M", bound=Message)
_T = TypeVar("_T")


class AsyncSagas:
    """Gives the methods of ``Sagas`` to async code. None of them blocks the event loop.

    As ``session``, pass an ``AsyncSession``, ``async_scoped_session`` or ``AsyncConnection``. A
    synchronous session, or one on another database, is refused. Workers are told, and signals are
    sent, once the session really commits. The signals' receivers run in a thread, and the commit
    waits for them. Messages that were sent inside a savepoint are rolled back with it. With a
    session, messages are validated and encoded on the event loop, so split a very long
    ``send_many``.

    With no session, or one in autocommit mode, a change commits at once, on a connection of the
    sagas' own, in one of ten threads. It may still commit after your asyncio task is cancelled, so
    give a ``message_id`` if you will try again. On SQLite it waits for any transaction that has
    written, including your own, so pass that transaction's session.
    """

    def __init__(self, sagas: Any) -> None:
        self._sagas = sagas

    async def send(
        self,
        message: Message,
        *,
        session: AnySession | None = None,
        message_id: str | None = None,
        to: str | None = None,
        at: datetime | None = None,
        delay: times.Delay | None = None,
        headers: Mapping[str, str] | None = None,
        expires: datetime | times.Delay | None = None,
    ) -> str:
        """Send a message and return its id, as ``sagas.send`` does."""
        return await self._twin("send", locals())

    async def send_many(
        self,
        messages: Iterable[Message],
        *,
        session: AnySession | None = None,
        message_ids: Sequence[str | None] | None = None,
        to: str | None = None,
        at: datetime | None = None,
        delay: times.Delay | None = None,
        headers: Mapping[str, str] | None = None,
        expires: datetime | times.Delay | None = None,
    ) -> list[str]:
        """Send several messages in one transaction, as ``sagas.send_many`` does."""
        return await self._twin("send_many", locals())

    async def publish(
        self,
        message: Message,
        *,
        session: AnySession | None = None,
        message_id: str | None = None,
        at: datetime | None = None,
        delay: times.Delay | None = None,
        headers: Mapping[str, str] | None = None,
        expires: datetime | times.Delay | None = None,
    ) -> str:
        """Publish an event and return its id, as ``sagas.publish`` does."""
        return await self._twin("publish", locals())

    async def enqueue(
        self,
        signature: Signature,
        *,
        session: AnySession | None = None,
        limit: str | None = None,
        share: object = None,
        retry: RetryPolicy | None = None,
        unique: str | None = None,
        debounce: times.Delay | None = None,
        max_wait: times.Delay | None = None,
    ) -> str:
        """Publish a Celery task if the transaction commits, as ``sagas.enqueue`` does."""
        return await self._twin("enqueue", locals())

    async def schedule(
        self,
        signature: Signature,
        *,
        at: datetime | None = None,
        delay: times.Delay | None = None,
        key: str | None = None,
        session: AnySession | None = None,
        cron: str | Crontab | None = None,
        zone: str | tzinfo | None = None,
        overlap: Overlap = "allow",
        limit: str | None = None,
        share: object = None,
    ) -> str:
        """Keep a Celery task in the database until it is due, as ``sagas.schedule`` does."""
        return await self._twin("schedule", locals())

    async def unschedule(self, key: str, *, session: AnySession | None = None) -> bool:
        """Cancel the scheduled task that has this key, and return whether one was still waiting."""
        return await self._twin("unschedule", locals())

    @overload
    async def state(self, cls: type[_S], key: object) -> _S | None: ...
    @overload
    async def state(self, cls: Workflow[..., Any], key: object) -> WorkflowState | None: ...
    async def state(self, cls: Any, key: object) -> Saga | None:
        """Return a copy of a saga's state, or None if the saga has not started or has ended."""
        return await self._twin("state", locals())

    @overload
    async def find(
        self, cls: type[_S], /, *, limit: int | None = None, after: object = None, **where: object
    ) -> list[_S]: ...
    @overload
    async def find(
        self,
        cls: Workflow[..., _T],
        /,
        *,
        limit: int | None = None,
        after: object = None,
        **where: object,
    ) -> list[Handle[_T]]: ...
    async def find(
        self, cls: Any, /, *, limit: int | None = None, after: object = None, **where: object
    ) -> list[Any]:
        """Return the live sagas whose lookups hold all these values, as ``sagas.find`` does."""
        find = partial(self._sagas.find, cls, limit=limit, after=after, **where)
        return cast("list[Any]", await off_loop(self._sagas._parts, "find", find))

    @overload
    async def ask(
        self,
        message: Message,
        reply: type[_M],
        *,
        timeout: times.Delay = 30,
        message_id: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> _M: ...
    @overload
    async def ask(
        self,
        message: Message,
        reply: None = None,
        *,
        timeout: times.Delay = 30,
        message_id: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None: ...
    async def ask(
        self,
        message: Message,
        reply: type[Message] | None = None,
        *,
        timeout: times.Delay = 30,
        message_id: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> Message | None:
        """Send a message and await its reply, holding neither a thread nor a connection."""
        runtime = await self._runtime()
        question = Question(runtime, message, reply, timeout, message_id, headers)
        answer = await runtime.database.off_loop(question.send)
        if answer is None:
            with question.awaited() as future, suppress(asyncio.TimeoutError):
                answer = await asyncio.wait_for(asyncio.wrap_future(future), question.remaining)
        answer = answer or await runtime.database.off_loop(question.give_up)
        return cast("Message | None", question.read(answer))

    async def _twin(self, name: str, arguments: Mapping[str, Any]) -> _T:
        """Run the synchronous method of that name. ``arguments`` is the caller's ``locals()``."""
        named = {key: value for key, value in arguments.items() if key not in ("self", "session")}
        call = partial(getattr(self._sagas, name), **named)
        return cast(_T, await off_loop(self._sagas._parts, name, call, arguments.get("session")))

    async def _runtime(self) -> Runtime:
        return await _runtime_of(self._sagas._parts)


async def off_loop(parts: Any, name: str, work: Callable[..., _T], given: Any = None) -> _T:
    """Do a method's blocking work. It is passed ``session=`` if an async one was given."""
    database = (await _runtime_of(parts)).database
    if given is not None:
        session = _checked(given, name)
        # One in autocommit mode has no transaction to share.
        if await session.run_sync(database.has_caller):
            return cast(_T, await session.run_sync(lambda plain: work(session=plain)))
    return await database.off_loop(work)


async def _runtime_of(parts: Any) -> Runtime:
    if not parts.is_built:
        # This imports the database's driver and the modules in sagas_modules.
        await asyncio.to_thread(lambda: parts.runtime)
    return cast("Runtime", parts.runtime)


def _checked(session: Any, method: str) -> Any:
    # An async_scoped_session stands for the current task's session.
    target = session() if hasattr(session, "registry") else session
    if hasattr(target, "sync_session") or hasattr(target, "sync_connection"):
        return target
    raise InvalidArgument(
        f"aio.{method} takes an AsyncSession or AsyncConnection as session=, not "
        f"{type(session).__name__}. A synchronous session goes to the plain {method}."
    )
