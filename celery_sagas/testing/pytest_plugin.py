"""pytest fixtures. Every suite in the environment loads this file, so it imports only pytest."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from celery_sagas.testing import Harness
    from celery_sagas.testing.waiting import HasLogs
    from celery_sagas.testing.workers import LocalWorker

pytest_plugins = ["celery_sagas.contrib.pytest_django"]

_STARTED = pytest.StashKey["list[LocalWorker]"]()
_OPENED = pytest.StashKey["list[Harness]"]()
_TIMELINE_LINES = 60


@pytest.fixture
def saga_harness(request: pytest.FixtureRequest) -> Iterator[Callable[..., Harness]]:
    """Open a ``Harness`` that closes with the test: ``harness = saga_harness(OverdueInvoice)``."""
    from celery_sagas.testing import Harness

    yield from opener(request, Harness)


@pytest.fixture
def saga_worker(request: pytest.FixtureRequest) -> Iterator[Callable[..., LocalWorker]]:
    """Start real workers that end with the test: ``saga_worker("proj", settings={...})``.

    Takes the arguments of ``LocalWorker``, and ``wait=False`` to return before it is ready.
    """
    from celery_sagas.testing.workers import LocalWorker

    def start(app: str, *, wait: bool = True, **options: Any) -> LocalWorker:
        worker = LocalWorker(app, **options)
        stack.callback(worker.close)
        request.node.stash.setdefault(_STARTED, []).append(worker)
        worker.start(wait=wait)
        return worker

    with ExitStack() as stack:
        yield start


@pytest.fixture
def saga_wait(request: pytest.FixtureRequest) -> Callable[..., Any]:
    """Wait for a true value: ``saga_wait(condition, timeout=60, sagas=sagas)``.

    A time-out shows the last outcome, failed messages, pending timeouts, and the logs of this
    test's workers, including those of pytest-celery's ``celery_setup``.
    """
    from celery_sagas.testing.waiting import wait_until

    def wait(condition: Callable[[], Any], what: str = "", **options: Any) -> Any:
        __tracebackhide__ = True
        return wait_until(condition, what, **{"workers": _workers_of(request.node), **options})

    return wait


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(
    item: pytest.Item,
) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    report = yield
    if report.failed:
        for worker in item.stash.get(_STARTED, []):
            report.sections.append((f"Log of {worker!r}", worker.logs()))
        for harness in item.stash.get(_OPENED, []):
            report.sections.append(("Saga timeline (UTC)", harness.timeline(_TIMELINE_LINES)))
    return report


def opener(
    request: pytest.FixtureRequest, make: Callable[..., Any]
) -> Iterator[Callable[..., Harness]]:
    def open_harness(*args: Any, **options: Any) -> Harness:
        harness: Harness = stack.enter_context(make(*args, **options))
        request.node.stash.setdefault(_OPENED, []).append(harness)
        return harness

    with ExitStack() as stack:
        yield open_harness


def _workers_of(item: pytest.Item) -> list[HasLogs]:
    started = item.stash.get(_STARTED, [])
    # pytest-celery's celery_setup is built on this fixture, which holds all of its workers.
    cluster = getattr(item, "funcargs", {}).get("celery_worker_cluster") or ()
    return [*started, *(node for node in cluster if getattr(node, "process", None) not in started)]
