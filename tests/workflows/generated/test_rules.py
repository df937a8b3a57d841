"""Generated workflows keep the rules. For a longer run, set SAGAS_TEST_SEEDS=1000-2000."""

import json
import logging
import os
import subprocess
import sys
from dataclasses import replace

import pytest

from celery_sagas.calls.undos import SagaUndos
from celery_sagas.engine import asks
from celery_sagas.engine.reports import REWIND
from celery_sagas.tasks.jobs import Job
from celery_sagas.workflows import copies, leftovers
from celery_sagas.workflows.rewinding import Rewind
from tests.support.servers import unique_name
from tests.workflows.generated import playing
from tests.workflows.generated.model import (
    HANDLES,
    MESSAGES,
    REPLAY,
    TASKS,
    UNDOS,
    differences,
    violations,
)
from tests.workflows.generated.scenarios import generate, shrink

SEEDS = range(*map(int, os.environ.get("SAGAS_TEST_SEEDS", "0-60").split("-")))


@pytest.fixture(autouse=True)
def _no_tracebacks_in_the_log():
    logging.disable(logging.ERROR)
    yield
    logging.disable(logging.NOTSET)


def check(seed, find=violations):
    if found := find(scenario := generate(seed)):
        small = shrink(scenario, lambda each: found[0][0] in dict(find(each)))
        story = playing.Play(small).timeline
        pytest.fail(f"{find(small)}\n\nThe smallest scenario:\n{json.dumps(small)}\n\n{story}")


@pytest.mark.parametrize("seed", SEEDS)
def test_the_rules_hold(seed):
    check(seed)


@pytest.mark.every_database
@pytest.mark.parametrize("seed", SEEDS[-4:])
def test_each_database_does_the_same(url, seed):
    check(seed, lambda each: violations(each, database=url, sagas_endpoint=unique_name()))


def test_a_process_with_another_hash_seed_does_the_same():
    """The two seeds put the scenarios' sets in opposite orders, so one differs from ours."""
    seeds = [each for each in SEEDS if '"over"' in json.dumps(generate(each))][: len(SEEDS) // 12]
    assert seeds
    ours = [playing.Play(generate(each)).history() for each in seeds]
    for hash_seed in ("1", "2"):
        command = [sys.executable, "-m", playing.__name__, *map(str, seeds)]
        output = subprocess.check_output(command, env=os.environ | {"PYTHONHASHSEED": hash_seed})
        for seed, one, other in zip(seeds, ours, json.loads(output), strict=True):
            assert differences(one, other) == [], f"seed {seed}"


def unisolated(wait, frames):
    return lambda ctx: wait.given["function"](ctx, *wait.given["args"])


def never_final(job, row, failure, fail=Job.fail):
    fail(job, row, replace(failure, is_final=False))


def never_undone(rewind, calls, undo, forget=Rewind._forget_calls):
    """A retry is left as it is, so that only an operator's rewind can show this."""
    forget(rewind, calls, undo=rewind._world.attempt.row.type != REWIND)


@pytest.mark.parametrize(
    ("rule", "owner", "name", "bug", "seed"),
    [
        pytest.param(
            REPLAY, copies, "isolated", unisolated, 0, id="a step changes the code's list"
        ),
        pytest.param(
            MESSAGES, leftovers, "turn_away", lambda *_, **__: None, 0, id="mail is dropped"
        ),
        pytest.param(UNDOS, SagaUndos, "undo_abandoned", lambda *_: None, 0, id="a loser is kept"),
        pytest.param(
            UNDOS, Rewind, "_forget_calls", never_undone, 33, id="a rewind drops its undos"
        ),
        pytest.param(HANDLES, asks, "end_starts", lambda *_: None, 0, id="a handle is not told"),
        pytest.param(TASKS, Job, "fail", never_final, 126, id="an expected error is retried"),
    ],
)
def test_a_planted_bug_is_found(monkeypatch, rule, owner, name, bug, seed):
    monkeypatch.setattr(owner, name, bug)
    # The seed is known to meet the bug. The others serve if the generator changes.
    assert any(rule in dict(violations(generate(each))) for each in (seed, *range(200)))
