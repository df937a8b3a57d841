"""Awaiting an ``async def`` task, and cancelling it."""

import asyncio
import os
import threading
from collections.abc import Callable, Coroutine
from contextlib import closing, nullcontext, suppress
from contextvars import Context, copy_context
from typing import Any

from celery_sagas.broker import patches
from celery_sagas.worker import green
from celery_sagas.worker.running import FRESH_FOR, Cancellation, cancellation, has_event_loop

_Coroutine = Coroutine[Any, Any, Any]
_threads = threading.local()
# Django's ``async_to_sync``, in a Django project. Its ORM then runs in the task's own thread, whose
# connection has the task's tenant and is closed by Celery when it goes stale.
async_to_sync: Callable[[Callable[[], _Coroutine]], Callable[[], Any]] | None = None


def complete(task: Any, coroutine: _Coroutine, context: Context | None = None) -> Any:
    """Run the coroutine to its end, in the thread that has the task's request if it can be."""
    context, watched = context or copy_context(), cancellation.get()
    # A thread runs one event loop at a time, and all greenlets share a thread.
    is_shared = green.is_green() or has_event_loop()
    if not (is_shared or async_to_sync):
        return context.run(_run, _loop_of_thread(), _watch(coroutine, watched, asks=True))
    current = patches.as_current_task(task, task.request) if task else nullcontext()
    stop = Cancellation(watched.ask if watched else lambda: False, 0)
    stop.ask()

    async def elsewhere() -> Any:
        with current:
            return await _watch(coroutine, stop, asks=not is_shared)

    def run() -> Any:
        with closing(asyncio.new_event_loop()) as loop:
            return context.run(_run, loop, elsewhere())

    try:
        if async_to_sync and not is_shared:
            return context.run(async_to_sync(elsewhere))
        return green.RealThread(run).result(stop.ask)
    finally:
        # A time limit may have ended the wait.
        stop.is_set = True


def _loop_of_thread() -> asyncio.AbstractEventLoop:
    """It outlives the task, so that a client which a module keeps can be used by the next one."""
    if getattr(_threads, "pid", None) != os.getpid():
        _threads.pid, _threads.loop = os.getpid(), asyncio.new_event_loop()
    loop: asyncio.AbstractEventLoop = _threads.loop
    return loop


def _run(loop: asyncio.AbstractEventLoop, coroutine: _Coroutine) -> Any:
    running = loop.create_task(coroutine)
    try:
        return loop.run_until_complete(running)
    finally:
        # A soft time limit is raised in the loop, and not in the coroutine.
        if running.cancel():
            with suppress(asyncio.CancelledError, Exception):
                loop.run_until_complete(running)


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
