"""A rewind stops the calls that it forgets before any worker has carried it out."""

import pytest

from tests.calls.parts import task
from tests.support.driven import Driven, migrated_database
from tests.workflows.test_flow import Placed, flow_of


@pytest.mark.parametrize("inline", [False, True])
@pytest.mark.parametrize("undo", [False, True])
def test_a_rewind_cancels_only_the_forgotten_unstarted_tasks_at_once(tmp_path, inline, undo):
    async def code(flow, placed):
        calls = (flow.call(task(each), undo=task("undo"), inline=inline) for each in "ab")
        await flow.gather(*calls)

    def unfinished():
        return sorted(e.type for e in driven.rows("tasks") if e.state != "cancelled")

    with migrated_database("sqlite", tmp_path) as url:
        driven = Driven(url)
        driven.register(flow_of(code))
        driven.batch(Placed())
        assert unfinished() == ["a", "b"]
        driven.instances.rewind("wf", "k", to=2, undo=undo)
        assert unfinished() == ["a"]
        driven.run()
        assert unfinished() == ["a", "b"]
        driven.close()
