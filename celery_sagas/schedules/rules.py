"""A cron rule's coming runs, and starting one of them.

The rule's row stands for its soonest run. A run that an operator has moved past a later occurrence
waits in the row's ``meta``, so the occurrences in between still happen.
"""

from collections.abc import Mapping
from dataclasses import replace
from datetime import datetime

from celery_sagas.api.cron import Cron
from celery_sagas.api.ids import new_id
from celery_sagas.engine import unique
from celery_sagas.engine.draft import Draft
from celery_sagas.engine.effects import Publish
from celery_sagas.engine.meta import TaskMeta
from celery_sagas.engine.ports import NothingPublished
from celery_sagas.engine.rows import TaskRow, but


def runs_of(row: TaskRow) -> dict[str, datetime]:
    """Return when each of a scheduled row's runs is due, by its task id."""
    return {row.message_id: row.due_at, **row.meta.later_runs}


def with_runs(rule: TaskRow, runs: Mapping[str, datetime], now: datetime) -> TaskRow:
    """Return the rule with these runs, and with its next occurrence unless that comes later."""
    assert rule.cron and rule.zone and rule.occurs_at
    following = Cron(rule.cron, rule.zone).after(max(now, rule.occurs_at))
    if all(following <= at for at in runs.values()):
        runs, rule = {new_id(): following, **runs}, but(rule, occurs_at=following)
    (task_id, at), *later = sorted(runs.items(), key=lambda run: run[1])
    meta = replace(rule.meta, later_runs=dict(later))
    return but(rule, message_id=task_id, meta=meta, **rule.timing(at, now))


def without_run(rule: TaskRow, task_id: str, now: datetime) -> TaskRow:
    return with_runs(rule, {id: at for id, at in runs_of(rule).items() if id != task_id}, now)


def resumed(rule: TaskRow, now: datetime) -> TaskRow:
    """Return the rule unpaused, and without the runs whose time has passed."""
    runs = {id: at for id, at in runs_of(rule).items() if at > now}
    return with_runs(but(rule, paused_at=None), runs, now)


def start_run(draft: Draft, rule: TaskRow, task_id: str, *, may_skip: bool) -> str:
    """Store a run as a task. Returns its id or, if it would overlap, that of the last run."""
    key = None if rule.meta.overlap == "allow" else rule.key
    ahead = [] if key is None else unique.unfinished(draft, key)
    # Only one run waits, so a task that always outlasts its interval builds no backlog.
    if len(ahead) > (0 if may_skip and rule.meta.overlap == "skip" else 1):
        return ahead[-1].message_id
    try:
        body = draft.setup.tasks.prepare(rule.body, rule.headers, task_id).body
    except NothingPublished:
        # Only a rule that an earlier release stored still meets its hooks here.
        return task_id
    except Exception:
        # Publishing meets the same error, and puts this occurrence in the failed list.
        body = rule.body
    task = TaskRow(task_id, "task", rule.type, None, body, rule.headers, TaskMeta(), unique_key=key)
    task.saga_type, task.saga_key = rule.saga_type, rule.saga_key
    task.limit_name, task.share = rule.limit_name, rule.share
    if key is None:
        draft.add(Publish(task))
        return task_id
    return unique.add_behind(draft, task, ahead, draft.now)
