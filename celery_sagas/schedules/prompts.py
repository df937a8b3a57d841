"""What a change to a scheduled task will do, in the words of the command line and the console."""

from collections.abc import Callable
from datetime import datetime

from celery_sagas.schedules.models import ScheduledTask


def prompts(task: ScheduledTask, show: Callable[[datetime], str | None]) -> dict[str, str]:
    """Return a sentence or two for each change that the task allows, by the method's name."""
    name, due = task.task, show(task.due_at)
    if not task.cron:
        when = "once the run before it has ended" if task.is_behind else "now"
        return {
            "reschedule": f"{name} will run at the new time, and not at {due}.",
            "trigger": f"{name} will run {when}, and not at {due}.",
            "cancel": f"{name} will not run.",
        }
    then = show(task.then_at) if task.then_at else "an unknown time"
    extra = f"{name} will run once more now"
    if task.overlap != "allow":
        extra += ", or after its last run if that is unfinished"
        extra += " (a run already in line counts as this one)"
    goes_on = "A run that is already under way or in line goes on."
    cancel = (
        f"{name} will not repeat: this ends every occurrence, until your program schedules it "
        f"again. {goes_on}"
    )
    if task.paused_at:
        return {
            "run_now": f"{extra}. It stays paused.",
            "resume": f"{name} will next run at {then}. The runs that it missed are not made up.",
            "cancel": cancel,
        }
    return {
        "reschedule": f"Only the run of {due} moves. Every other run keeps its time.",
        "trigger": f"{name} will run now in place of its run of {due}, and next at {then}.",
        "run_now": f"{extra}. Its run of {due} still happens.",
        "skip": f"{name} will not run at {due}. Its next run will be at {then}.",
        "pause": f"{name} will not run at {due}, or at any later time, until it is resumed. "
        + goes_on,
        "cancel": cancel,
    }
