"""The campaign can fail."""

import pytest

from chaos import campaign, planted


@pytest.mark.parametrize(("bug", "finding"), planted.BUGS.items())
def test_the_checker_catches_a_planted_bug(bug, finding, database, broker, tmp_path):
    verdict = campaign.run(planted.plan(bug), database, broker, tmp_path)

    assert verdict.findings[finding]
