"""An endpoint as the host of workflows' ``delay`` and of handles."""

import asyncio
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, TypeVar, cast

from celery import current_app

from celery_sagas.aio import off_loop
from celery_sagas.api import hosts
from celery_sagas.api.handle import RunRef, SendOptions, Sighting, SightingTest
from celery_sagas.api.ids import new_id
from celery_sagas.api.message import Message
from celery_sagas.api.saga import Saga
from celery_sagas.assembly import Assembly
from celery_sagas.broker.following import FollowedTasks
from celery_sagas.broker.workflow_signatures import of_call, stores_results
from celery_sagas.engine.decide import current_attempt
from celery_sagas.instances.control import InstanceControl
from celery_sagas.operations.names import operator
from celery_sagas.runs import continuations, operations
from celery_sagas.runs.waiting import RunWait, wait_for
from celery_sagas.runtime import Runtime
from celery_sagas.worker.workflow_tasks import tasks_of

_T = TypeVar("_T")


class EndpointHost:
    def __init__(self, parts: Callable[[], Assembly], unattached: Callable[[], Assembly]) -> None:
        """Both functions give the endpoint's parts. The first attaches it to its app."""
        self._parts, self._unattached = parts, unattached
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

    def claim_as_it_stands(self, saga: type[Saga]) -> int:
        parts = self._unattached()
        if parts.standing_in:
            return self.claim_on(saga) * 2
        return 2 * parts.declared.has(saga) + bool(current_app == parts.bound_app)

    def app_with_task(self, workflow: Any) -> Any:
        parts = self._unattached()
        if stand_in := parts.standing_in:
            app = cast(FollowedTasks, stand_in.tasks).app
        elif (app := parts.bound_app) is None:
            return None
        tasks_of(app).need(workflow)
        return app

    def start(
        self, workflow: Any, message: Message, options: SendOptions, as_task: Mapping[str, Any]
    ) -> RunRef:
        runtime = self.runtime
        app = cast(FollowedTasks, runtime.tasks).app
        has_links = as_task.get("link") or as_task.get("link_error")
        # Celery stores no eager result, and a harness reaches no result backend.
        is_real = not (app.conf.task_always_eager or runtime.pass_time)
        if not (has_links or (is_real and stores_results(app, as_task.get("ignore_result")))):
            return operations.start(runtime, workflow.name, message, options)
        id = new_id() if options.id is None else options.id
        then = of_call(runtime.tasks, workflow.name, id, as_task)
        return continuations.start(runtime, workflow.name, message, options, then)

    def locate(self, saga: type[Saga], key: object, id: str | None) -> RunRef:
        return operations.locate(self.runtime, saga, key, id)

    def look(self, wanted: RunRef) -> Sighting:
        return operations.look(self.runtime, wanted)

    def wait(self, wanted: RunRef, test: SightingTest, seconds: float | None) -> Sighting | None:
        return wait_for(self.runtime, wanted, test, seconds)

    async def wait_async(
        self, wanted: RunRef, test: SightingTest, seconds: float | None
    ) -> Sighting | None:
        wait = await self.off_loop("get", lambda: RunWait(self.runtime, wanted, test, seconds))
        if await self.off_loop("get", wait.begin):
            with wait.awaited() as future, suppress(asyncio.TimeoutError):
                wait.end(await asyncio.wait_for(asyncio.wrap_future(future), seconds))
        return wait.seen

    async def off_loop(self, name: str, work: Callable[..., _T], session: Any = None) -> _T:
        return await off_loop(self._parts(), name, work, session)

    def send(self, wanted: RunRef, message: Message, options: SendOptions) -> str:
        return operations.send(self.runtime, wanted, message, options)

    def abort(self, wanted: RunRef, reason: str | None, actor: str | None, session: Any) -> None:
        if wanted.start_id:
            operations.abort(self.runtime, wanted, operator(actor, reason), session)
        else:
            instances, name = InstanceControl(self.runtime), wanted.names[0]
            instances.abort(name, wanted.key, reason=reason, actor=actor, session=session)

    @property
    def runtime(self) -> Runtime:
        return self._parts().runtime
