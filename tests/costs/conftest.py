import math
from datetime import timedelta
from types import SimpleNamespace

import pytest

from benchmarks.proxy import CountingProxy
from celery_sagas.broker import inbox
from celery_sagas.store import liveness
from celery_sagas.store.dialects import plans
from celery_sagas.tasks import publishing
from celery_sagas.worker import loop
from tests.costs.meter import SCALE, Meter

pytestmark = pytest.mark.slow


@pytest.fixture(scope="package")
def proxy(shared_database):
    return CountingProxy(shared_database("costs", "postgresql"))


@pytest.fixture
def meter(proxy, monkeypatch):
    """Whatever the engine would do after some real time is put off, or left to the stopwatch."""
    meter = Meter(proxy)
    monkeypatch.setattr(liveness, "_TRUSTED_SECONDS", math.inf)
    monkeypatch.setattr(plans, "_PLAN_SECONDS", math.inf)
    monkeypatch.setattr(plans.Plans, "_are_dropped", False)
    monkeypatch.setattr(publishing, "_TURN_SECONDS", math.inf)
    monkeypatch.setattr(loop, "_PATIENCE", timedelta(hours=1))
    # No real pause ends a stream of outcomes, which still has its wake-ups as often as it would.
    monkeypatch.setattr(inbox, "_GATHERING", inbox._GATHERING * SCALE)
    monkeypatch.setattr(inbox, "time", SimpleNamespace(monotonic=lambda: meter.seconds * SCALE))
    yield meter
    meter.sagas.close()
