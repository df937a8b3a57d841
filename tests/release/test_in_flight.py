"""Workflows that the last release left half done end as they would have under that release."""

import json
import os
import subprocess
import sys
from datetime import datetime, timezone

import pytest

from celery_sagas import workflow
from celery_sagas.testing import Harness
from tests.release import in_flight
from tests.support import released


def run(tree, url, *phases):
    command = [sys.executable, "-m", "tests.release.in_flight", url, *phases]
    environment = {**os.environ, "PYTHONPATH": str(tree)}
    return json.loads(subprocess.check_output(command, cwd=tree, env=environment))


@pytest.fixture(scope="module")
def expected(format_2_tree, tmp_path_factory):
    return run(format_2_tree, f"sqlite:///{tmp_path_factory.mktemp('whole')}/db", "begin", "finish")


def test_they_end_with_the_same_results_uuids_and_random_numbers(
    format_2_tree, expected, database_url
):
    before = run(format_2_tree, database_url, "begin")
    after = run(released.ROOT, database_url, "finish")
    assert (len(before), len(after)) == (4, 7)
    assert before + after == expected

    later = datetime(2031, 1, 2, tzinfo=timezone.utc)
    with Harness(in_flight.varied, database=database_url, now=later) as h:
        assert h.instances.get("varied", "declined").status == "failed"
        h.stub("charge"), h.failed.retry(*h.failed)
        assert {each.status for each in h.instances.list()} == {"completed"}


@pytest.mark.parametrize("how", ["terminate", "abort", "abort with other code", "erase"])
def test_the_messages_that_its_record_holds_untaken_are_listed_at_the_end(
    format_2_tree, database_url, how
):
    @workflow(key="key", receives=[in_flight.Vote], name="picky")
    async def other(flow, opened: in_flight.Opened):
        await flow.sleep(1)

    run(format_2_tree, database_url, "leave_untaken")
    code = other if "other" in how else in_flight.picky
    later = datetime(2031, 1, 1, 0, 5, tzinfo=timezone.utc)
    with Harness(code, database=database_url, now=later, raise_errors=False) as h:
        getattr(h.instances, how.split()[0])("picky", "k"), h.advance(600)
        listed = [json.loads(each.body)["by"] for each in h.failed]
        assert listed == ([] if how == "erase" else ["cat", "dan"])
