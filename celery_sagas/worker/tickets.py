"""What a worker's main process tells its pool, with each followed task and each wake-up."""

from typing import Any, TypedDict

from celery_sagas.api.addresses import ReportTo
from celery_sagas.api.ids import new_id
from celery_sagas.broker.events import sending_as
from celery_sagas.tasks.runs import Run

# The field of a request that holds its ticket.
TICKET = "celery_sagas_ticket"


class Ticket(TypedDict, total=False):
    # Whose lease to take. The main process renews whatever is leased under this token.
    token: str
    worker: str
    has_database: bool
    # Whether the worker handles the endpoint's messages, and the queues that it consumes.
    serves: bool
    queues: list[str]
    # Whether the pool would stop this request at a time limit, whatever it was doing by then.
    has_time_limit: bool
    # Whether the task has error callbacks besides ours.
    has_error_callbacks: bool
    # The worker's name while its task events are on.
    events_as: str | None
    # These two are set later, and are seen only in the process that set them.
    is_over: bool
    is_reported: bool


def ticket_for(consumer: Any, request: Any, worker: str) -> Ticket:
    owners = request.task, consumer.controller
    limits = (getattr(each, name) for each in owners for name in ("time_limit", "soft_time_limit"))
    return {
        "token": new_id(),
        "worker": worker,
        "queues": list(consumer.app.amqp.queues.consume_from),
        "has_time_limit": any(request.time_limits) or any(limits),
        "has_error_callbacks": len(request.errbacks or ()) > 1,
        "events_as": sending_as(consumer),
    }


def run_of(ticket: Ticket, address: ReportTo, task_id: str, retries: int = 0) -> Run:
    return Run(address, task_id, ticket["token"], ticket["worker"], retries)
