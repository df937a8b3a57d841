"""What a call costs on PostgreSQL, in counts that are the same on any machine.

If a change lowers a count, lower it here. One that raises a count needs a reason.
"""

import pytest

from tests.costs.meter import Cost

WORKFLOWS, CALLS = 48, 5


@pytest.mark.parametrize(
    ("inline", "expected"),
    [
        pytest.param(True, Cost(0, 1, 2, 20), id="inline"),
        pytest.param(False, Cost(1, 6, 7, 36), id="ordinary"),
    ],
)
def test_one_more_call_in_a_lone_workflow(meter, inline, expected):
    meter.cost_of(1, 3, inline)

    short, longer = meter.cost_of(1, 2, inline), meter.cost_of(1, 3, inline)

    assert Cost(*(more - less for less, more in zip(short, longer, strict=True))) == expected


def backlog(meter, inline):
    """The cost of the workflows' first steps and their ends is included."""
    meter.cost_of(1, 3, inline)
    return meter.cost_of(WORKFLOWS, CALLS, inline)


def test_a_backlog_of_inline_calls(meter):
    cost = backlog(meter, inline=True)

    assert cost.messages <= 0.1 * WORKFLOWS * CALLS
    assert cost.round_trips <= WORKFLOWS * CALLS
    assert cost == Cost(8, 31, 95, 608)


def test_a_backlog_of_ordinary_calls(meter):
    assert backlog(meter, inline=False) == Cost(249, 526, 585, 2010)
