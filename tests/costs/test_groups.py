"""How inline calls are grouped, by a stopwatch that only their tasks move."""

import pytest

from celery_sagas.worker.groups import InlineGroup
from tests.costs import meter as metering


@pytest.mark.parametrize(("seconds", "largest"), [(0.004, 16), (0.006, 1)])
def test_only_quick_tasks_are_grouped(meter, monkeypatch, seconds, largest):
    def note(group, jobs):
        sizes.append(len(jobs))
        return run(group, jobs)

    sizes, run = [], InlineGroup.run
    monkeypatch.setattr(InlineGroup, "run", note)
    monkeypatch.setattr(metering, "TASK_SECONDS", seconds)

    meter.cost_of(20, 1, inline=True)

    assert (sizes[0], max(sizes), sum(sizes)) == (1, largest, 20)
