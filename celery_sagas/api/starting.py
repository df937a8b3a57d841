"""The methods that a workflow shares with a Celery task."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import partial
from typing import Any, Generic, ParamSpec, TypeVar

from celery import canvas, current_app

from celery_sagas.api import times
from celery_sagas.api.errors import InvalidArgument, suggestion
from celery_sagas.api.handle import Handle, SendOptions
from celery_sagas.api.hosts import app_of, host_of
from celery_sagas.api.message import Message
from celery_sagas.api.task_arguments import sendable

_P = ParamSpec("_P")
_T = TypeVar("_T")

# A name without a module may also be that of another service's task. This option tells them apart.
IS_WORKFLOW = "sagas_workflow"

# They say how a task travels through the broker. A start is stored in the database instead.
_BROKER_OPTIONS = (
    *("queue", "routing_key", "exchange", "priority", "serializer", "compression"),
    *("retry", "retry_policy", "shadow", "add_to_parent", "producer", "connection"),
)
_OPTIONS: tuple[str, ...] = (
    *("session", "countdown", "eta", "expires", "task_id", "headers"),
    *_BROKER_OPTIONS,
    *("link", "link_error", "ignore_result"),
)


class Startable(ABC, Generic[_P, _T]):
    __saga__: type[Any]
    __name__: str
    # The message classes that start the workflow.
    starts: tuple[type[Message], ...]

    @property
    @abstractmethod
    def returns(self) -> Any:
        """The type of its result."""

    @abstractmethod
    def start_from(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Message:
        """Check the arguments of a call, and return the message that is stored for them."""

    @abstractmethod
    def task_names(self, app: Any) -> list[str]:
        """Return the names that it has as a task of that app. Its signatures have the first."""

    def s(self, /, *args: Any, **kwargs: Any) -> Any:
        """Return a Celery signature that starts the workflow, for a chain, a chord or beat.

        Whatever follows the signature runs when the workflow ends.
        """
        return self.signature(args, kwargs)

    def si(self, /, *args: Any, **kwargs: Any) -> Any:
        """Return a Celery signature that ignores the result of the task before it."""
        return self.signature(args, kwargs, immutable=True)

    def signature(
        self,
        args: Sequence[Any] | None = None,
        kwargs: Mapping[str, Any] | None = None,
        options: Mapping[str, Any] | None = None,
        **more: Any,
    ) -> Any:
        """Return a Celery signature with options, as a task's ``signature`` does."""
        app = app_of(self)
        task = self.task_names(app or current_app)[0]
        return canvas.Signature(
            task,
            [sendable(each, self.starts) for each in args or ()],
            {name: sendable(each, self.starts) for name, each in (kwargs or {}).items()},
            {**(options or {}), **({} if "." in task else {IS_WORKFLOW: True})},
            **{"app": app, **more},
        )

    def delay(self, /, *args: _P.args, **kwargs: _P.kwargs) -> Handle[_T]:
        """Start the workflow with these arguments, and return a handle on the run.

        Inside Django's ``atomic()``, the workflow starts only if that transaction commits.
        """
        return self.apply_async(args, kwargs)

    # Celery gives tasks this name under Django.
    delay_on_commit = delay

    def apply_async(
        self,
        args: Sequence[Any] | None = None,
        kwargs: Mapping[str, Any] | None = None,
        *,
        session: Any = None,
        countdown: times.Delay | None = None,
        eta: datetime | None = None,
        expires: datetime | times.Delay | None = None,
        task_id: str | None = None,
        headers: Mapping[str, str] | None = None,
        limit: str | None = None,
        share: object = None,
        **options: Any,
    ) -> Handle[_T]:
        """Start the workflow with options, and return a handle on the run.

        With ``session``, the workflow starts only if that session's transaction commits. ``limit``
        names an entry of ``sagas_limits``. The workflow then waits, in order of ``priority``, until
        the limit has room, and counts against the limit until it ends.

        If ``task_id`` has been used already, nothing starts, and you get the handle of the earlier
        start. ``link``, ``link_error`` and ``ignore_result`` work as they do for a task. Celery's
        options for the broker, such as ``queue``, are accepted and have no effect.
        """
        if unknown := sorted(options.keys() - set(_OPTIONS)):
            hint = suggestion(unknown[0], (*_OPTIONS, "limit", "share"))
            raise InvalidArgument(f'A workflow\'s apply_async has no option "{unknown[0]}".{hint}')
        if not isinstance(args, list | tuple | None) or not isinstance(kwargs, Mapping | None):
            raise InvalidArgument(
                "apply_async takes a list of arguments and a dict of keyword arguments, as in "
                f"{self.__name__}.apply_async([7], {{}})."
            )
        if None not in (eta, countdown):
            raise InvalidArgument("Both eta= and countdown= were given. Give only one of them.")
        due: times.When | None = None if eta is None else times.instant(eta, "eta")
        due = due if countdown is None else times.duration(countdown, "countdown")
        place = limit, share, options.get("priority")
        start, host = self.start_from(args or (), kwargs or {}), host_of(self.__saga__)
        stored_with = SendOptions(session, due, times.expiry(expires), task_id, headers, *place)
        run = host.start(self, start, stored_with, options)
        return Handle(host, self.__saga__, run, self.returns)

    def handle(self, key: object = None, *, id: str | None = None) -> Handle[_T]:
        """Return a handle on the latest run of ``key``, or on the run of the start ``id``."""
        host = host_of(self.__saga__)
        return Handle(host, self.__saga__, host.locate(self.__saga__, key, id), self.returns)

    @property
    def aio(self) -> AsyncStarts[_P, _T]:
        """Gives the methods for async code, as in ``await import_upload.aio.delay(7)``."""
        return AsyncStarts(self)


class AsyncStarts(Generic[_P, _T]):
    """Starts a workflow from async code. You get it as the workflow's ``aio`` attribute."""

    def __init__(self, workflow: Startable[_P, _T]) -> None:
        self._workflow = workflow

    async def delay(self, /, *args: _P.args, **kwargs: _P.kwargs) -> Handle[_T]:
        """Start the workflow with these arguments, and return a handle on the run."""
        return await self.apply_async(args, kwargs)

    async def apply_async(
        self,
        args: Sequence[Any] | None = None,
        kwargs: Mapping[str, Any] | None = None,
        *,
        session: Any = None,
        **options: Any,
    ) -> Handle[_T]:
        """Start the workflow as ``Workflow.apply_async`` does, with an async ``session``."""
        start = partial(self._workflow.apply_async, args, kwargs, **options)
        return await host_of(self._workflow.__saga__).off_loop("apply_async", start, session)
