"""Each canvas goes through `apply_async` and through each of our calls, to one real worker.

That worker has one thread and starts last, so the order in which it runs the tasks is fixed.
SAGAS_TEST_CANVASES sets how many canvases are generated.
"""

import json
import os
import re
from collections import defaultdict
from contextlib import contextmanager
from dataclasses import dataclass, field

import pytest
from celery import current_app
from celery.result import GroupResult

from celery_sagas import InvalidArgument
from tests.support.servers import fresh_database, server_url
from tests.support.site import deployed
from tests.tasks.canvases import SHAPES, UNDONE, Caller, Run, build
from tests.tasks.work import Journal

pytestmark = pytest.mark.filterwarnings("ignore::celery.exceptions.CPendingDeprecationWarning")

ALL_SHAPES = [
    *SHAPES,
    *map(str, range(int(os.environ.get("SAGAS_TEST_CANVASES", 40)))),
]
#: Each of our calls, and what it must equal.
CONTROLS = {"enqueue": "apply_async", "schedule": "apply_async", "call": "apply_async"}
CONTROLS["undo"] = "delay"
UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")


@dataclass
class Outcome:
    refused: bool = False
    id: str | None = None
    is_group: bool = False
    ran: list = field(default_factory=list)
    result: object = None


def start(site, way, shape, run, swaps=0):
    if way in ("call", "undo"):
        site.sagas.send(Run(shape=shape, run=run, as_undo=way == "undo", swaps=swaps))
        return Outcome()
    canvas = build(site.app, shape, run, swaps)
    if way in ("apply_async", "delay"):
        try:
            result = canvas.apply_async() if way == "apply_async" else canvas.delay(UNDONE)
        except (TypeError, AttributeError):
            return Outcome(refused=True)
        return Outcome(id=result.id, is_group=isinstance(result, GroupResult))
    try:
        if way == "enqueue":
            return Outcome(id=site.sagas.enqueue(canvas))
        return Outcome(id=site.sagas.schedule(canvas, delay=0.01))
    except InvalidArgument:
        return Outcome(refused=True)


@contextmanager
def as_current(app):
    previous = current_app._get_current_object()
    app.set_current()
    try:
        yield
    finally:
        previous.set_current()


def comparable(entries, run):
    """With each id replaced by the label of its task, and without the name of the run."""
    labels = {entry["id"]: entry["label"] for entry in entries if "id" in entry}
    text = UUID.sub(lambda found: labels.get(found[0], "?"), json.dumps(entries, sort_keys=True))
    return json.loads(text.replace(f"{run}:", ""))


def result_of(site, outcome):
    result = site.app.AsyncResult(outcome.id)
    return result.result if result.successful() else result.state


def drain(site, journal):
    """Until two markers, the second sent once the first has run, have no task between them."""
    while True:
        before = len(journal.entries(""))
        site.app.send_task("undone").get(timeout=300)
        if len(journal.entries("")) == before:
            return


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    journal = Journal(folder := tmp_path_factory.mktemp("parity"))
    redis = server_url("redis")
    with (
        fresh_database("postgresql") as database_url,
        deployed(
            "tests.tasks.canvases",
            database_url,
            redis,
            journal=str(folder),
            result_backend=redis,
            result_expires=600,
            task_routes={"item": {"queue": "{endpoint}.errors"}},
        ) as site,
    ):
        site.worker(pool="solo", queues=[site.endpoint], wait=False)
        runs = {
            (way, shape): f"{site.endpoint}-{way}-{shape}"
            for shape in ALL_SHAPES
            for way in {*CONTROLS, *CONTROLS.values()}
        }
        # Celery 5.5 gives some parts of a canvas to the current app.
        with as_current(site.app):
            found = {key: start(site, *key, run) for key, run in runs.items()}
        waiting = (
            "select 1 from celery_sagas_messages where failed_at is null "
            "union all select 1 from celery_sagas_tasks where available_at is not null "
            "union all select 1 from celery_sagas_calls c join celery_sagas_sagas s "
            "on s.id = c.saga_id where c.status = 'running' and s.key like '%-undo-%'"
        )
        site.wait_until(lambda: not site.sql(waiting), "all to be published")
        site.worker(pool="solo", queues=[f"{site.endpoint}.tasks", f"{site.endpoint}.errors"])
        drain(site, journal)
        site.app.send_task("undone", queue=site.endpoint).get(timeout=300)
        site.wait_until(lambda: not site.sql(waiting), "the outcomes to be handled")

        entries = defaultdict(list)
        for entry in journal.entries(""):
            entries[entry["label"].partition(":")[0]].append(entry)
        for (way, shape), outcome in found.items():
            run = runs[way, shape]
            outcome.ran = comparable(entries[run], run)
            if outcome.id:
                [outcome.result] = comparable([{"is": result_of(site, outcome)}], run)
            elif way in ("call", "undo") and (state := site.sagas.state(Caller, run)):
                outcome.refused = state.refused
                outcome.result = comparable([{"is": each} for each in state.outcomes], run)
        yield found


@pytest.mark.parametrize("shape", ALL_SHAPES)
@pytest.mark.parametrize("way", CONTROLS)
def test_the_same_tasks_run_with_the_same_arguments_in_the_same_order(outcomes, way, shape):
    ours, theirs = outcomes[way, shape], outcomes[CONTROLS[way], shape]
    if (way, shape) == ("undo", "chain with an empty start"):
        # Celery 5.5 loses this chain's argument, so the same task in another chain stands in.
        theirs = outcomes["delay", "chain with an empty end"]
    has_no_outcome = way in ("call", "undo") and theirs.is_group
    assert ours.refused == (theirs.refused or has_no_outcome)
    assert ours.ran == ([] if ours.refused else theirs.ran)
    if way in ("enqueue", "schedule"):
        assert ours.result == theirs.result
    elif way == "call" and not ours.refused:
        failed = theirs.result["is"] in ("FAILURE", "PENDING")
        assert ours.result == [{"is": "failed"} if failed else theirs.result]


def test_the_controls_ran(outcomes):
    controls = [outcomes["apply_async", shape] for shape in ALL_SHAPES]
    assert sum(bool(each.ran) for each in controls) > 0.9 * len(controls)
