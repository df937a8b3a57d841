from types import SimpleNamespace

import pytest

from celery_sagas.testing import waiting


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    clock.sleep = lambda seconds: setattr(clock, "now", clock.now + seconds)
    monkeypatch.setattr(waiting, "time", clock)
    return clock


def test_a_wait_outlasts_its_timeout_while_there_is_progress(clock):
    assert waiting.wait_until(lambda: clock.now > 100, timeout=10, progress=lambda: clock.now // 8)


def test_a_wait_ends_one_timeout_after_the_last_progress(clock):
    with pytest.raises(waiting.WaitTimeout, match="Waited 10 s without progress for the end"):
        waiting.wait_until(bool, "the end", timeout=10, progress=lambda: min(clock.now, 30))

    assert 40 <= clock.now < 42
