"""The overview, the workflows' times, the metrics, and the events that nobody received."""

from flask import Blueprint, g, request
from werkzeug import Response

from celery_sagas.admin.console.queries import OfType, operations
from celery_sagas.admin.console.web.inputs import Paging, read_form, read_query, refuse_unknown
from celery_sagas.admin.console.web.metrics import Figure, Labels, gauges
from celery_sagas.admin.console.web.shell import page
from celery_sagas.instances.timings import MOST_COUNTED, SAMPLED, WorkflowSummary

overview = Blueprint("overview", __name__)


@overview.get("/", endpoint="index")
def show_status() -> Response:
    return page(
        "overview.html",
        status=operations().status(zone=g.zone),
        unfinished=operations().bulk.unfinished(),
    )


@overview.get("/metrics")
def metrics() -> Response:
    status = operations().status()
    unhandled, late = status.age(status.oldest_unhandled), status.age(status.oldest_due)
    calls = {name: each.count for name, each in status.calls.items()}
    ages = {name: status.age(each.oldest) for name, each in status.calls.items()}
    figures: dict[str, tuple[Figure, str]] = {
        "backlog_messages": (status.backlog, "Messages that a worker could handle now."),
        "oldest_unhandled_seconds": (unhandled, "How long the oldest of those has waited."),
        "delayed_messages": (status.delayed, "Messages that wait for their time or a retry."),
        "held_messages": (status.held, "Messages that wait for their saga to start."),
        "failed_messages": (status.failed, "Messages in the failed list."),
        "pending_timeouts": (status.pending_timeouts, "Timeouts that have yet to fire."),
        "overdue_timeouts": (status.overdue_timeouts, "Timeouts five minutes late or more."),
        "failed_timeouts": (status.failed_timeouts, "Timeouts in the failed list."),
        "timeout_lateness_seconds": (late, "How late the most overdue pending timeout is."),
        "overdue_schedules": (status.overdue_schedules, "Schedules five minutes late or more."),
        "paused_schedules": (status.paused_schedules, "Rules that an operator has paused."),
        "unsent_messages": (
            status.unsent,
            "Tasks and messages that the broker should have by now.",
        ),
        "oldest_unsent_seconds": (status.age(status.oldest_unsent), "The oldest one's wait."),
        "calls": (calls, "Calls and limited tasks that something waits for."),
        "oldest_call_seconds": (ages, "How long ago the oldest of those was made."),
        "paused_sagas": (status.paused_sagas, "Sagas that an operator has paused."),
        "kept_messages": (status.kept, "Messages, timeouts and outcomes that wait for those."),
        "workers": (status.workers, "Live workers that handle the endpoint's messages."),
        **_of_workflows(operations().sagas.workflows()),
    }
    return gauges(
        {name: meaning for name, (_, meaning) in figures.items()},
        {status.endpoint: {name: value for name, (value, _) in figures.items()}},
    )


def _of_workflows(workflows: list[WorkflowSummary]) -> dict[str, tuple[Figure, str]]:
    counts, queue, run = dict[Labels, float](), dict[Labels, float](), dict[Labels, float]()
    for workflow in workflows:
        named = ("workflow", workflow.name)
        counts |= {(named, ("status", status)): n for status, n in workflow.counts.items()}
        for step in workflow.steps:
            labels = named, ("kind", step.kind), ("step", step.name)
            for figure, spread in ((queue, step.queue), (run, step.run)):
                if spread:
                    figure[(*labels, ("percentile", "50"))] = spread.median
                    figure[(*labels, ("percentile", "95"))] = spread.p95
    return {
        "workflow_instances": (counts, f"Instances of each workflow, up to {MOST_COUNTED:,}."),
        "step_queue_seconds": (queue, "How long the latest instances' tasks waited for a worker."),
        "step_run_seconds": (run, "How long the latest instances' steps took, once started."),
    }


@overview.get("/workflows")
def workflows() -> Response:
    refuse_unknown([])
    found = operations().sagas.workflows()
    return page("workflows.html", workflows=found, most_counted=MOST_COUNTED, sampled=SAMPLED)


@overview.get("/unreceived")
def unreceived() -> Response:
    query, paging = read_query(OfType), read_form(Paging, request.args)
    found = operations().journals.unreceived(query.type, **paging.model_dump())
    return page("unreceived.html", found=found)
