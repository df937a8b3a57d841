"""The campaign can fail."""

import pytest

from chaos import campaign, planted


@pytest.fixture(scope="module")
def verdict(postgresql, redis, tmp_path_factory):
    """Of one run with every bug in it."""
    postgresql.start(), redis.start()
    plan = planted.plan(list(planted.BUGS))
    return campaign.run(plan, postgresql, redis, tmp_path_factory.mktemp("planted"))


# On a busy machine the load goes on for longer, and all of it must be handled before the verdict.
@pytest.mark.timeout(1500)
@pytest.mark.parametrize("bug", planted.BUGS)
def test_the_checker_catches_a_planted_bug(bug, verdict):
    _, kind, text = planted.BUGS[bug]

    assert verdict.shows(kind, text), verdict.findings[kind]
