"""``Sagas``: one endpoint, put together on a Celery app."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import datetime, tzinfo
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, ParamSpec, TypeVar, cast, overload

from celery_sagas import integrations
from celery_sagas.aio import AsyncSagas
from celery_sagas.api import times
from celery_sagas.api.calls import RetryPolicy
from celery_sagas.api.context import Context
from celery_sagas.api.cron import Cron, Crontab, Overlap
from celery_sagas.api.decorators import HandlerLimits
from celery_sagas.api.errors import ConfigurationError, InvalidArgument
from celery_sagas.api.handle import Handle, RunRef
from celery_sagas.api.limits import check_name
from celery_sagas.api.message import Message
from celery_sagas.api.registry import Middleware
from celery_sagas.api.saga import Saga, saga_class
from celery_sagas.api.scopes import Signature
from celery_sagas.api.settings import Settings
from celery_sagas.api.unique import Unique
from celery_sagas.api.workflow import (
    Code,
    Declaring,
    IfRunning,
    IfUntaken,
    Receives,
    Workflow,
    WorkflowState,
    workflow,
)
from celery_sagas.asking import Question
from celery_sagas.assembly import Assembly
from celery_sagas.calls.listing import CallList
from celery_sagas.failed.listing import FailedList
from celery_sagas.hosting import EndpointHost
from celery_sagas.instances.control import InstanceControl
from celery_sagas.limits.listing import LimitList
from celery_sagas.lookups import indexing
from celery_sagas.operations import callers, names
from celery_sagas.operations.names import definition_of
from celery_sagas.schedules import scheduling
from celery_sagas.schedules.listing import ScheduleList
from celery_sagas.store import schema
from celery_sagas.timeouts.listing import TimeoutList
from celery_sagas.workflows import fields

if TYPE_CHECKING:
    from sqlalchemy import Engine

_S = TypeVar("_S", bound=Saga)
_M = TypeVar("_M", bound=Message)
_T = TypeVar("_T")
_P = ParamSpec("_P")
_R = TypeVar("_R", bound="type[Saga] | Workflow[..., Any]")
_H = TypeVar("_H", bound=Callable[[Any, Context], None])
_W = TypeVar("_W", bound=Middleware)

_ATTRIBUTE = "_celery_sagas"


def sagas_of(app: Any) -> Sagas | None:
    """The endpoint on a Celery app, if it has one."""
    return cast("Sagas | None", getattr(app, _ATTRIBUTE, None))


class Sagas:
    """Adds sagas and workflows to a Celery app. Make one for each app: ``sagas = Sagas(app)``.

    The settings are read, and the database is reached, on first use.

    Many methods take ``session``: a SQLAlchemy ``Session``, ``scoped_session`` or ``Connection`` on
    the sagas' database. The change then joins that session's transaction, and the session is never
    committed or closed for you. With no session, or one in autocommit mode, the change commits at
    once. Inside a handler, every change joins the handler's transaction.
    """

    # Whether it may become one endpoint with another Sagas object on the same app.
    _shares_app = False

    def __init__(self, app: Any = None, *, engine: Engine | None = None) -> None:
        self._own_parts = Assembly(self, engine)
        self._host = EndpointHost(lambda: self._parts, lambda: self._own_parts)
        if app is not None:
            self.init_app(app)

    def init_app(self, app: Any, *, engine: Engine | None = None) -> None:
        """Attach to a Celery or Flask app. An app factory may do so again, with a new app."""
        self._own_parts.engine = engine or self._own_parts.engine
        if integrations.adopt(self, app):
            return
        if not hasattr(app, "steps"):
            raise ConfigurationError(
                f"Sagas needs a Celery or Flask app, not {type(app).__name__}."
            )
        other = sagas_of(app)
        if other is not None and other._own_parts is not self._own_parts:
            self._join(other)
        self._own_parts.bind(app)
        if other is None:
            setattr(app, _ATTRIBUTE, self)
            self._own_parts.install(app)

    def _init_later(self, find_app: Callable[[], Any]) -> None:
        """Attach on first use, to the Celery app that the function then returns."""
        self._own_parts.bind_later(lambda: self.init_app(find_app()))

    def _join(self, other: Sagas) -> None:
        if not (self._shares_app or other._shares_app):
            raise ConfigurationError(
                f"{other.app!r} already has a Sagas object. An app is one endpoint: import that "
                "object."
            )
        ours, theirs = self._own_parts, other._own_parts
        theirs.declared.absorb(ours.declared)
        theirs.engine = ours.engine or theirs.engine
        # Modules may have imported either object, so both must stay, with one state.
        self._own_parts = theirs

    @property
    def _parts(self) -> Assembly:
        # Attaching may join this object to another, and so replace its parts.
        self._own_parts.bind_if_waiting()
        return self._own_parts

    # Declaring

    def register(self, saga: _R, /, *more: type[Saga] | Workflow[..., Any]) -> _R:
        """Register saga classes and workflows. It also works as a decorator."""
        self._own_parts.declared.add_saga(saga)
        for each in more:
            self._own_parts.declared.add_saga(each)
        return saga

    @overload
    def workflow(self, function: Code[_P, _T], /) -> Workflow[_P, _T]: ...
    @overload
    def workflow(
        self,
        /,
        *,
        key: str | Sequence[str] | None = None,
        receives: Receives = (),
        lookups: str | Sequence[str] = (),
        name: str | None = None,
        aliases: Sequence[str] = (),
        version: int = 1,
        if_running: IfRunning = "fail",
        if_untaken: IfUntaken = "fail",
        if_completed: Literal["restart", "ignore"] = "restart",
        if_missing: Literal["wait", "ignore"] = "wait",
        attempts: int | None = None,
        time_limit: times.Delay | None = None,
        journal: Literal["events", "full"] | None = None,
        retention: times.Delay | None = None,
    ) -> Declaring: ...
    def workflow(
        self,
        function: Any = None,
        /,
        *,
        key: str | Sequence[str] | None = None,
        receives: Receives = (),
        lookups: str | Sequence[str] = (),
        name: str | None = None,
        aliases: Sequence[str] = (),
        version: int = 1,
        if_running: IfRunning = "fail",
        if_untaken: IfUntaken = "fail",
        if_completed: Literal["restart", "ignore"] = "restart",
        if_missing: Literal["wait", "ignore"] = "wait",
        attempts: int | None = None,
        time_limit: times.Delay | None = None,
        journal: Literal["events", "full"] | None = None,
        retention: times.Delay | None = None,
    ) -> Any:
        """Declare a workflow, as ``celery_sagas.workflow`` does, and register it."""
        options: dict[str, Any] = {
            k: v for k, v in locals().items() if k not in ("self", "function")
        }
        declare = workflow(**options)

        def register(function: Any) -> Any:
            return self.register(declare(function))

        return register if function is None else register(function)

    @overload
    def handler(self, function: _H) -> _H: ...
    @overload
    def handler(
        self, *, attempts: int | None = None, time_limit: times.Delay | None = None
    ) -> Callable[[_H], _H]: ...
    def handler(
        self,
        function: Any = None,
        *,
        attempts: int | None = None,
        time_limit: times.Delay | None = None,
    ) -> Any:
        """Register a function that handles messages and belongs to no saga. Use it as a decorator.

        The function's annotation says which messages it takes.
        """
        limits = HandlerLimits.checked(attempts, time_limit)

        def register(function: _H) -> _H:
            self._own_parts.declared.add_handler(function, limits)
            return function

        return register if function is None else register(function)

    def middleware(self, function: _W) -> _W:
        """Register ``function(message, ctx, call_next)`` to run around each message's handlers.

        It also runs around timeouts and tasks' outcomes. The first one registered is outermost. If
        it does not call ``call_next``, the handlers are skipped. A handler's exception fails the
        attempt even if the middleware catches it.
        """
        self._own_parts.declared.add_middleware(function)
        return function

    # Sending

    def send(
        self,
        message: Message,
        *,
        session: Any = None,
        message_id: str | None = None,
        to: str | None = None,
        at: datetime | None = None,
        delay: times.Delay | None = None,
        headers: Mapping[str, str] | None = None,
        expires: datetime | times.Delay | None = None,
    ) -> str:
        """Send a message to the sagas and handlers that take it, and return the message's id.

        The message is stored in the database. It goes to the endpoint ``to``. With no ``to``, it
        goes where ``sagas_routes`` says, or else to this endpoint. After ``expires``, which is a
        time or a delay, the message is recorded and not handled.

        Sending a ``message_id`` that was seen within ``sagas_retention`` does nothing. If the
        connection breaks, the driver's error is raised, and the message may or may not be stored.
        It is then safe to send it again with the same ``message_id``.
        """
        due = times.when(at, delay)
        return callers.post(
            self._parts.runtime,
            session,
            lambda sender: sender.send(
                message, to, due, headers, message_id, times.expiry(expires)
            ),
        )

    def send_many(
        self,
        messages: Iterable[Message],
        *,
        session: Any = None,
        message_ids: Sequence[str | None] | None = None,
        to: str | None = None,
        at: datetime | None = None,
        delay: times.Delay | None = None,
        headers: Mapping[str, str] | None = None,
        expires: datetime | times.Delay | None = None,
    ) -> list[str]:
        """Send several messages in one transaction, as ``send`` does, and return their ids."""
        if isinstance(messages, Message):
            raise InvalidArgument("send_many takes a list of messages. For one, use send.")
        due, batch = times.when(at, delay), list(messages)
        ids = [None] * len(batch) if message_ids is None else list(message_ids)
        if len(ids) != len(batch):
            raise InvalidArgument(f"There are {len(batch)} messages but {len(ids)} message_ids.")
        return callers.post(
            self._parts.runtime,
            session,
            lambda sender: sender.send_many(batch, to, due, headers, ids, times.expiry(expires)),
        )

    def publish(
        self,
        message: Message,
        *,
        session: Any = None,
        message_id: str | None = None,
        at: datetime | None = None,
        delay: times.Delay | None = None,
        headers: Mapping[str, str] | None = None,
        expires: datetime | times.Delay | None = None,
    ) -> str:
        """Publish an event, and return its id.

        It goes to this endpoint's handlers, and to every endpoint that ``sagas_routes`` lists for
        it.
        """
        due = times.when(at, delay)
        return callers.post(
            self._parts.runtime,
            session,
            lambda sender: sender.publish(message, due, headers, message_id, times.expiry(expires)),
        )

    @overload
    def ask(
        self,
        message: Message,
        reply: type[_M],
        *,
        timeout: times.Delay = 30,
        message_id: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> _M: ...
    @overload
    def ask(
        self,
        message: Message,
        reply: None = None,
        *,
        timeout: times.Delay = 30,
        message_id: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None: ...
    def ask(
        self,
        message: Message,
        reply: type[Message] | None = None,
        *,
        timeout: times.Delay = 30,
        message_id: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> Message | None:
        """Send a message, wait for its handler, and return the first reply of the class ``reply``.

        With no ``reply``, it returns None once the message has been handled. Raises ``Rejected``,
        ``AskFailed`` or ``AskTimeout``. Asking again with the same ``message_id`` gives the same
        answer.
        """
        question = Question(self._parts.runtime, message, reply, timeout, message_id, headers)
        return cast("Message | None", question.wait())

    def enqueue(
        self,
        signature: Signature,
        *,
        session: Any = None,
        limit: str | None = None,
        share: object = None,
        retry: RetryPolicy | None = None,
        unique: str | None = None,
        debounce: times.Delay | None = None,
        max_wait: times.Delay | None = None,
    ) -> str:
        """Publish a Celery task if the transaction commits, and return the task's id.

        - ``limit`` names an entry of ``sagas_limits``, and the task waits until that limit has
          room. ``share`` names the task's tenant.
        - ``retry`` is a ``RetryPolicy``, which runs the task again if it fails.
        - ``unique`` is a key. While a task with that key is unfinished, no other is stored, and you
          get the id of the unfinished one.
        - ``debounce`` makes each call replace the task that waits under that key, and put it off
          for that long, but not past ``max_wait`` from the first call. A call that comes while the
          task is running causes one more run.
        """
        alike = Unique.checked(unique, debounce, max_wait)
        return callers.post(
            self._parts.runtime,
            session,
            lambda sender: sender.enqueue(signature, None, None, limit, share, retry, alike),
        )

    def schedule(
        self,
        signature: Signature,
        *,
        at: datetime | None = None,
        delay: times.Delay | None = None,
        key: str | None = None,
        session: Any = None,
        cron: str | Crontab | None = None,
        zone: str | tzinfo | None = None,
        overlap: Overlap = "allow",
        limit: str | None = None,
        share: object = None,
    ) -> str:
        """Keep a Celery task in the database until it is due, and return the task's id.

        If a task with the same ``key`` is waiting, this one replaces it.

        With ``cron``, the task repeats until you call ``unschedule``. The rule is read in ``zone``.
        By default, that is UTC for text, and the app's time zone for Celery's ``crontab``, which
        means what it does in beat. ``overlap`` says what happens if a run falls due while the last
        one is unfinished: see ``Overlap``.
        """
        due = times.when(at, delay)
        runtime = self._parts.runtime
        if rule := Cron.checked(cron, zone, due, runtime.tasks.zone):
            return scheduling.repeat(runtime, session, signature, rule, key, overlap, limit, share)
        if overlap != "allow":
            raise InvalidArgument("overlap= is about the runs of a cron= rule, so it needs one.")
        return callers.post(
            runtime, session, lambda sender: sender.enqueue(signature, due, key, limit, share)
        )

    def unschedule(self, key: str, *, session: Any = None) -> bool:
        """Cancel the scheduled task that has this key, and return whether one was still waiting.

        A key is free again once a worker has begun to publish its task.
        """
        check_name("A schedule's key", key)
        return callers.in_draft(self._parts.runtime, session, partial(scheduling.unschedule, key))

    @property
    def aio(self) -> AsyncSagas:
        """Gives the methods for async code, as in ``await sagas.aio.send(...)``."""
        return AsyncSagas(self)

    # Looking and operating

    @overload
    def state(self, cls: type[_S], key: object) -> _S | None: ...
    @overload
    def state(self, cls: Workflow[..., Any], key: object) -> WorkflowState | None: ...
    def state(self, cls: Any, key: object) -> Saga | None:
        """Return a copy of a saga's state, or None if the saga has not started or has ended."""
        return callers.state(self._parts.runtime, saga_class(cls), key)

    @overload
    def find(
        self, cls: type[_S], /, *, limit: int | None = None, after: object = None, **where: object
    ) -> list[_S]: ...
    @overload
    def find(
        self,
        cls: Workflow[..., _T],
        /,
        *,
        limit: int | None = None,
        after: object = None,
        **where: object,
    ) -> list[Handle[_T]]: ...
    def find(
        self, cls: Any, /, *, limit: int | None = None, after: object = None, **where: object
    ) -> list[Any]:
        """Return the live sagas whose lookups hold all these values, in the order of their keys.

        For a workflow, it returns handles. For the next page, pass the last item as ``after``.
        """
        after = after.key if isinstance(after, Handle) else after
        found = indexing.find(self._parts.runtime, saga_class(cls), where, limit, after)
        if not isinstance(cls, Workflow):
            return [state for _, state in found]
        saga = saga_class(cls)
        names = definition_of(self._parts.runtime.registry, saga).names
        runs = (RunRef(names, row.key, row.meta.handle_id or row.id) for row, _ in found)
        return [Handle(self._host, saga, each, cls.returns) for each in runs]

    @overload
    def handle(self, cls: Workflow[..., _T], key: object) -> Handle[_T]: ...
    @overload
    def handle(self, cls: type[Saga], key: object) -> Handle[Any]: ...
    def handle(self, cls: Any, key: object) -> Handle[Any]:
        """Return a handle on the latest run of a key, for a workflow or a saga class.

        The result of a saga class is the value that it gave to ``ctx.complete``.
        """
        saga, returns = saga_class(cls), cls.returns if isinstance(cls, Workflow) else Any
        return Handle(self._host, saga, self._host.locate(saga, key, None), returns)

    def reindex(
        self, cls: type[Saga] | Workflow[..., Any], *, progress: Callable[[int], None] | None = None
    ) -> int:
        """Add a saga's live instances to its lookups, and return how many there were.

        Run it after you add a lookup. If it is interrupted, run it again, and it goes on from
        there.
        """
        runtime = self._parts.runtime
        saga = names.definition_of(runtime.registry, saga_class(cls))
        return indexing.reindex(runtime, saga, progress or (lambda _: None), fields.refresh)

    @property
    def instances(self) -> InstanceControl:
        """Lists and repairs the instances of sagas and workflows."""
        return InstanceControl(self._parts.runtime)

    @property
    def schedules(self) -> ScheduleList:
        """Lists and changes scheduled tasks."""
        return ScheduleList(self._parts.runtime)

    @property
    def timeouts(self) -> TimeoutList:
        """Lists and changes pending timeouts."""
        return TimeoutList(self._parts.runtime)

    @property
    def failed(self) -> FailedList:
        """Lists, retries and discards the messages that have failed."""
        return FailedList(self._parts.runtime)

    @property
    def calls(self) -> CallList:
        """Lists and repairs the tasks that were called, enqueued or scheduled."""
        return CallList(self._parts.runtime)

    @property
    def limits(self) -> LimitList:
        """Shows, changes and pauses the limits on rate and concurrency."""
        return LimitList(self._parts.runtime)

    def migrate(self) -> None:
        """Create or upgrade the tables. It is safe to run again, or twice at once."""
        schema.migrate(self._parts.runtime.database)

    def close(self) -> None:
        """Close this process's connections and stop its thread. Later use opens them again."""
        self._own_parts.close()

    @property
    def app(self) -> Any:
        """The Celery app."""
        return self._parts.app

    @property
    def settings(self) -> Settings:
        """The ``sagas_*`` settings, as attributes without that prefix."""
        return self._parts.settings
