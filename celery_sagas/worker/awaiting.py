"""Awaiting an ``async def`` task, and cancelling it."""

import asyncio
import os
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, nullcontext, suppress
from contextvars import Context, copy_context
from typing import Any

from celery.exceptions import SoftTimeLimitExceeded

from celery_sagas.broker import patches
from celery_sagas.worker import green
from celery_sagas.worker.running import FRESH_FOR, Cancellation, cancellation, has_event_loop

_Coroutine = Coroutine[Any, Any, Any]
_threads = threading.local()
# How often a task that has ended looks whether its threads have.
_STEP = 0.01
# Django's ``async_to_sync``, in a Django project. Its ORM then runs in the task's own thread, whose
# connection has the task's tenant and is closed by Celery when it goes stale.
async_to_sync: Callable[[Callable[[], _Coroutine]], Callable[[], Any]] | None = None


class _Executor(ThreadPoolExecutor):
    """A loop's default executor, which can be waited for and then used again."""

    def __init__(self) -> None:
        super().__init__(thread_name_prefix="asyncio")
        self.unfinished: set[Future[Any]] = set()

    def submit(self, fn: Any, /, *args: Any, **kwargs: Any) -> Future[Any]:
        self.unfinished.add(future := super().submit(fn, *args, **kwargs))
        future.add_done_callback(self.unfinished.discard)
        return future


class _EventLoop:
    """An event loop that runs one task at a time."""

    def __init__(self) -> None:
        self._loop, self._executor = asyncio.new_event_loop(), _Executor()
        self._loop.set_default_executor(self._executor)

    def run(self, coroutine: _Coroutine) -> Any:
        running = self._loop.create_task(coroutine)
        try:
            result = self._loop.run_until_complete(running)
        except BaseException as error:
            # A soft time limit is raised in the loop, and not in the coroutine.
            if running.cancel():
                with suppress(asyncio.CancelledError, Exception):
                    self._loop.run_until_complete(running)
            # Anything else is the end of the process.
            if isinstance(error, asyncio.CancelledError | Exception):
                self._wait_for_threads()
            raise
        self._wait_for_threads()
        return result

    def close(self) -> None:
        self._loop.close()

    def _wait_for_threads(self) -> None:
        """Wait for ``asyncio.to_thread`` calls. They outlast a cancel, and an undo must follow."""
        for future in self._executor.unfinished.copy():
            while not future.done():
                # The loop goes on, since the thread may be waiting for it.
                with suppress(SoftTimeLimitExceeded):
                    self._loop.run_until_complete(asyncio.sleep(_STEP))


def complete(task: Any, coroutine: _Coroutine, context: Context | None = None) -> Any:
    """Run the coroutine to its end, in the thread that has the task's request if it can be."""
    context, watched = context or copy_context(), cancellation.get()
    # A thread runs one event loop at a time, and all greenlets share a thread.
    is_shared = green.is_green() or has_event_loop()
    if not (is_shared or async_to_sync):
        return context.run(_loop_of_thread().run, _watch(coroutine, watched, asks=True))
    current = patches.as_current_task(task, task.request) if task else nullcontext()
    stop = Cancellation(watched.ask if watched else lambda: False, 0)
    stop.ask()

    async def elsewhere() -> Any:
        with current:
            return await _watch(coroutine, stop, asks=not is_shared)

    def run() -> Any:
        with closing(_EventLoop()) as loop:
            return context.run(loop.run, elsewhere())

    try:
        if async_to_sync and not is_shared:
            return context.run(async_to_sync(elsewhere))
        return green.RealThread(run).result(stop.ask)
    finally:
        # A time limit may have ended the wait.
        stop.is_set = True


def _loop_of_thread() -> _EventLoop:
    """Return this thread's event loop. Tasks share it, so they can share a module's client."""
    if getattr(_threads, "pid", None) != os.getpid():
        _threads.pid, _threads.loop = os.getpid(), _EventLoop()
    loop: _EventLoop = _threads.loop
    return loop


async def _watch(coroutine: _Coroutine, watched: Cancellation | None, *, asks: bool) -> Any:
    running = asyncio.ensure_future(coroutine)

    async def cancel_when_told(told: Cancellation) -> None:
        while not told.is_set:
            await asyncio.sleep(FRESH_FOR)
            if asks:
                await asyncio.to_thread(told.ask)
        running.cancel()

    watcher = watched and asyncio.ensure_future(cancel_when_told(watched))
    try:
        return await running
    finally:
        if watcher:
            watcher.cancel()
            await asyncio.wait([watcher])
