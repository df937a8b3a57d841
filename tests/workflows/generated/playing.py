"""Playing a scenario on a harness as its senders, tasks and operator, and keeping what they saw."""

import asyncio
import json
import sys
from collections import Counter
from contextlib import suppress
from datetime import timedelta
from functools import cache, partial

from celery import Celery

from celery_sagas import (
    AskFailed,
    AskTimeout,
    ChangeRejected,
    InvalidArgument,
    NotFound,
    Rejected,
    cancelled,
)
from celery_sagas.testing import Harness
from celery_sagas.workflows import records
from tests.workflows.generated import script
from tests.workflows.generated.scenarios import generate
from tests.workflows.generated.script import Answer, Declined, Note, Ping, Pong, Start, Stepped

LIVE = ("live", "failed", "paused")
SETTINGS = {
    "sagas_immediate_retries": 1,
    "sagas_retry_delays": [1.7093],
    "sagas_call_lease": 3.1007,
    "sagas_early_wait": 7.3011,
    "sagas_journal": "full",
    "sagas_report_timeouts": False,
}
DURATIONS = {"quick": 1.1003, "slow": 4.7009, "async": 2.9011, "undo": 2.3001}
MOST_ROUNDS = 80


@cache
def tasks_with_ids():
    """Return an app whose tasks give `work` their ids, which a plain function is not told."""
    app = Celery("generated", set_as_current=False, fixups=[])

    @app.task(bind=True, name="with_id", shared=False, typing=False)
    def with_id(self, *args, **kwargs):
        return app.work(self.request.id, *args, **kwargs)

    @app.task(bind=True, name="async", shared=False, typing=False)
    async def interruptible(self, *args, **kwargs):
        result = app.work(self.request.id, *args, **kwargs)
        if cancelled():  # The worst case: it is interrupted when it has had its effect.
            raise asyncio.CancelledError
        return result

    return app


def key_of(entry):
    return entry.key or json.loads(entry.body).get("key", "main")


class Play:
    """A `cold` one replays the record for each input, even within a batch."""

    def __init__(self, scenario, *, cold=False, **options):
        self.scenario, self.runs, self.calls = scenario, {}, {}
        # By message id: the message, and whether a live instance was there to accept it.
        self.sent, self.accepted = {}, set()
        # By message id: what its asker was told at first, and on asking again at the end.
        self.first_answers, self.answers = {}, {}
        # By message id: the handle of a start that was made with `apply_async`, and what it said.
        self._handles, self.outcomes = {}, {}
        # By message id: when it expires, if it does.
        self.expiries = {}
        # What tasks did, in order; and by task id, what each has returned.
        self.effects, self.undos, self._results, self._tries = [], [], {}, []
        # Each run of a called task, until the operator first retries something.
        self.attempts, self._is_lost = [], False
        # The instances that the operator aborted; the ids of the parked undos that it ran; and
        # for each retry or rewind, the entry's key and how many notes there were by then.
        self.aborted, self.chosen_undos, self.retries = set(), set(), []
        # The messages that may have been waiting to start an instance when it was aborted.
        self.forestalled = set()
        # The paths of the calls whose undos the operator dropped in a rewind.
        self.spared = set()
        self._back_at = script.EPOCH
        self.workflow = script.workflows(scenario, self.runs, self.calls)
        options |= SETTINGS | {"sagas_batch_size": scenario.get("batch", 100)}
        with Harness(self.workflow, now=script.EPOCH, raise_errors=False, **options) as self.h:
            self._arrange(cold)
            for kind, given in scenario["events"]:
                getattr(self, kind)(**given)
            self._settle()
            self._collect()

    def _arrange(self, cold):
        h = self.h
        h._runtime.rehearses = False
        if cold:
            h._runtime.registry.add_middleware(self._run_cold)
        h._driver.stubs.kill = partial(self._kill, h._driver.stubs.kill)
        app = tasks_with_ids()
        app.work = self._work
        for name, seconds in DURATIONS.items():
            h.stub(name, returns=app.tasks.get(name) or app.tasks["with_id"], after=seconds)

    def _kill(self, kill, *arguments):
        """The worst case: a task that is lost has had its effect."""
        self._is_lost = True
        kill(*arguments, ran=True)
        self._is_lost = False

    def _run_cold(self, message, ctx, call_next):
        self.forget()
        self.h._runtime.attempt().draft.remembered.clear()
        call_next()

    # Tasks. Each takes its id as its idempotency key.

    def _work(self, task_id, *args, **kwargs):
        is_undo, outcome = "path" in kwargs, "returned"
        try:
            if task_id not in self._results:
                work = partial(self._undo, task_id) if is_undo else self._do
                self._results[task_id] = work(*args, **kwargs)
            return self._results[task_id]
        except (Declined, ValueError) as error:
            outcome = type(error).__name__
            raise
        finally:
            if not (is_undo or self.retries or self._is_lost):
                ended = {"outcome": outcome, "was_cancelled": cancelled()}
                self.attempts.append({"id": task_id, "path": args[0], **ended})

    def _do(self, path, luck):
        options = self.calls[path]
        self._tries.append(path)
        if cancelled() and options.get("if_cancelled") == "give up":
            raise ValueError(path)
        if (tries := self._tries.count(path)) <= options.get("failures", 0):
            raise (Declined if "declines" in options else ValueError)(path)
        result = {"path": path, "effect": f"{path}@{tries}"}
        self.effects.append(result | {"seconds": self.seconds})
        return result

    def _undo(self, task_id, result=None, *, path, fails):
        self._tries.append(("undo", path))
        if fails and self._tries.count(("undo", path)) == 1:
            raise ValueError(path)
        undo = {"path": path, "effect": result and result["effect"], "seconds": self.seconds}
        self.undos.append(undo | {"is_chosen": task_id in self.chosen_undos})
        return "undone"

    @property
    def seconds(self):
        return script.seconds_at(self.h.now)

    # Events

    def wait(self, seconds):
        self.h.advance(seconds)

    def send(self, pong=False, bad=False, ask=None, expires=None):
        self._post((Pong if pong else Ping)(label=f"m{len(self.sent)}", bad=bad), ask, expires)

    def start(self, different=False, ask=None):
        self._post(Start(label=f"m{len(self.sent)}" if different else "usual"), ask)

    def outage(self, seconds):
        self.h.outage(seconds)
        self._back_at = max(self._back_at, self.h.now + timedelta(seconds=seconds))

    def lose(self, task):
        self.h.lose(task)

    def forget(self):
        records.cache.clear()

    def pause(self, child=False):
        for each in self._instances(*LIVE, child=child)[:1]:
            self.h.instances.pause(self.workflow, each.key)

    def resume(self):
        while paused := self._instances("paused"):
            self.h.instances.resume(self.workflow, paused[0].key)

    def abort(self, child=False):
        for key in (
            [each.key for each in self._instances(*LIVE, child=True)[:1]] if child else ["main"]
        ):
            self._abort(key)

    def retry(self, force=False):
        """Retry all but the undos that were parked for a person to judge."""
        for entry in self._entries():
            if "It was not run" not in entry.error:
                self._retry(entry, force)

    def rewind(self, back=1, keep=False, child=False):
        """Go back so many steps, but not to the first, which names the run."""
        for each in self._instances(*LIVE, child=child)[:1]:
            steps = self.h.instances.steps(self.workflow, each.key)[1:][-back:]
            # A task that starts during the rewind belongs to the new calls.
            self.retries.append((each.key, len(self.h.messages(Note))))
            try:
                if steps:
                    self.h.instances.rewind(
                        self.workflow, each.key, to=steps[0].number, undo=not keep
                    )
                    given = (step.arguments for step in steps if keep and step.undo)
                    self.spared.update((e["args"] or [e["kwargs"]["key"]])[0] for e in given)
                    return
            except (InvalidArgument, ChangeRejected) as refusal:
                assert "cannot go back" in str(refusal) or "no worker" in str(refusal)
            self.retries.pop()

    def discard(self):
        """Discard the messages that have crashed the code."""
        for entry in self._entries():
            if "Crash" in entry.error and entry.id in self.sent:
                self.h.failed.discard(entry)

    def _post(self, message, ask, expires=None):
        self.sent[id := f"m{len(self.sent)}"] = message
        if self.h.now >= self._back_at and self._instances(*LIVE, child=False):
            self.accepted.add(id)
        if ask:
            self.first_answers[id] = self._ask(id, ask)
        elif isinstance(message, Start) and len(self.sent) % 3:
            self._handles[id] = self.workflow.apply_async([message], task_id=id)
        else:
            self.expiries[id] = expires and self.seconds + expires
            self.h.send(message, message_id=id, expires=expires)

    def _ask(self, id, seconds):
        try:
            return [
                "answer",
                self.h.ask(self.sent[id], Answer, timeout=seconds, message_id=id).label,
            ]
        except Rejected as error:
            return ["rejected", str(error)]
        except AskTimeout as error:
            return ["withdrawn" if error.withdrawn else "waiting"]
        except AskFailed:
            return ["failed"]

    def _abort(self, key):
        was_live = key in [each.key for each in self._instances(*LIVE, "aborting")]
        with suppress(NotFound, ChangeRejected):
            self.aborted.add(self.h.instances.abort(self.workflow, key).id)
            self.forestalled.update(() if was_live else self.sent.keys() - self.accepted)

    def _retry(self, entry, force):
        before = len(self.h.messages(Note))
        with suppress(ChangeRejected, InvalidArgument, NotFound):
            self.h.failed.retry(entry, force=force)
            self.retries.append((key_of(entry), before))

    def _instances(self, *statuses, child=None):
        found = sorted(self.h.instances.list(), key=lambda each: each.key)
        return [e for e in found if e.status in statuses and child in (None, e.key != "main")]

    def _entries(self):
        return sorted(self.h.failed, key=lambda each: (key_of(each), each.failed_at, each.seq))

    # The end

    def _settle(self):
        """Do what a patient operator would, until nothing is live and no undo is listed."""
        self.h.advance_to(max(self.h.now, self._back_at))
        self.resume()
        failures = Counter()
        for _ in range(MOST_ROUNDS):
            self.wait(500)
            undos = [e for e in self._entries() if e.error.startswith("The undo")]
            if failed := self._instances("failed"):
                failures[key := failed[-1].key] += 1
                if failures[key] > 2:
                    self._abort(key)
                    continue
                for entry in self._entries():
                    if key_of(entry) == key and entry not in undos:
                        self._retry(entry, force=True)
            elif undos:
                before = len(self.h.tasks)
                self._retry(undos[0], force=False)
                self.chosen_undos.update(each.id for each in self.h.tasks[before:])
            elif self._instances("live", child=False):
                self.send()
                self.send(pong=True)
            else:
                return

    def _collect(self):
        h = self.h
        self.notes, self.steps, self.tasks = h.messages(Note), h.messages(Stepped), h.tasks
        self.failed, self.instances = self._entries(), self._instances(*LIVE, "aborting")
        keys = sorted(each.key for each in h.instances.list() if each.key != "main")
        self.journal = [
            entry for key in ["main", *keys] for entry in h.instances.journal(self.workflow, key)
        ]
        self.timeline = h.timeline()
        for id, first in self.first_answers.items():
            self.answers[id] = first if first == ["withdrawn"] else self._ask(id, 0.001)
        for id, handle in self._handles.items():
            result = handle.get() if handle.status == "completed" else None
            self.outcomes[id] = {"status": handle.status, "result": result, **handle.fields}

    def history(self):
        """Return all that must be the same in each play of the scenario, as lines of text."""
        lines = [
            *(each.model_dump() for each in (*self.notes, *self.steps)),
            *([e.name, e.args, e.kwargs.get("path"), script.seconds_at(e.at)] for e in self.tasks),
            *([each.key, each.type] for each in self.failed),
            *([e.key, e.event] for e in self.journal if e.event in ("completed", "aborted")),
            self.answers,
            self.outcomes,
        ]
        return list(map(json.dumps, lines))


if __name__ == "__main__":
    json.dump([Play(generate(int(each)), cold=True).history() for each in sys.argv[1:]], sys.stdout)
