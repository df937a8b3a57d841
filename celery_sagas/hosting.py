"""An endpoint as the host of workflows' ``delay`` and of handles."""

import asyncio
from collections.abc import Callable
from concurrent import futures
from contextlib import suppress
from typing import Any, TypeVar

from celery import current_app

from celery_sagas.aio import off_loop
from celery_sagas.api import hosts
from celery_sagas.api.handle import Sending, Sighting, Test, Wanted
from celery_sagas.api.message import Message
from celery_sagas.api.saga import Saga
from celery_sagas.assembly import Assembly
from celery_sagas.engine.decide import current_attempt
from celery_sagas.instances.listing import InstanceList
from celery_sagas.operations.names import operator
from celery_sagas.runs import operations
from celery_sagas.runs.waiting import Wait
from celery_sagas.runtime import Runtime

_T = TypeVar("_T")


class EndpointHost:
    def __init__(self, parts: Callable[[], Assembly]) -> None:
        """The function gives the endpoint's parts, which change as it is attached to its app."""
        self._parts = parts
        hosts.candidates[self] = None

    def retire(self) -> None:
        """Take no more starts. Its handles still work."""
        hosts.candidates.pop(self, None)

    def claim_on(self, saga: type[Saga]) -> int:
        """A running handler's endpoint comes first, then a harness, and then the current app."""
        parts = self._parts()
        stand_in = parts.standing_in
        registry = stand_in.registry if stand_in else parts.registry
        if not registry.has(saga):
            return 0
        if (attempt := current_attempt.get()) and attempt.draft.setup.registry is registry:
            return 5
        return 4 if stand_in else 1 + parts.has_app + (current_app == parts.bound_app)

    def start(self, saga: type[Saga], message: Message, options: Sending) -> Wanted:
        return operations.start(self._runtime, saga.__stored_names__[0], message, options)

    def locate(self, saga: type[Saga], key: object, id: str | None) -> Wanted:
        return operations.locate(self._runtime, saga, key, id)

    def look(self, wanted: Wanted) -> Sighting:
        return operations.look(self._runtime, wanted)

    def wait(self, wanted: Wanted, test: Test, seconds: float | None) -> Sighting | None:
        wait = Wait(self._runtime, wanted, test, seconds)
        if wait.begin():
            with wait.awaited() as future, suppress(futures.TimeoutError):
                wait.end(future.result(seconds))
        return wait.seen

    async def wait_async(
        self, wanted: Wanted, test: Test, seconds: float | None
    ) -> Sighting | None:
        wait = await self.off_loop("get", lambda: Wait(self._runtime, wanted, test, seconds))
        if await self.off_loop("get", wait.begin):
            with wait.awaited() as future, suppress(asyncio.TimeoutError):
                wait.end(await asyncio.wait_for(asyncio.wrap_future(future), seconds))
        return wait.seen

    async def off_loop(self, name: str, work: Callable[..., _T], session: Any = None) -> _T:
        return await off_loop(self._parts(), name, work, session)

    def send(self, wanted: Wanted, message: Message, options: Sending) -> str:
        return operations.send(self._runtime, wanted, message, options)

    def abort(self, wanted: Wanted, reason: str | None, actor: str | None, session: Any) -> None:
        if wanted.start_id:
            operations.abort(self._runtime, wanted, operator(actor, reason), session)
        else:
            instances, name = InstanceList(self._runtime), wanted.names[0]
            instances.abort(name, wanted.key, reason=reason, actor=actor, session=session)

    @property
    def _runtime(self) -> Runtime:
        return self._parts().runtime
