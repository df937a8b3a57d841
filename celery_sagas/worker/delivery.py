"""One delivery of a followed task: its lease, its run through Celery's tracer, and its end.

The lease is taken before the tracer, so a spare copy fires no signal and no hook. It is given up
after the tracer has sent what follows the task.
"""

import asyncio
import inspect
from collections.abc import Callable
from contextlib import nullcontext, suppress
from contextvars import Context as Variables
from contextvars import ContextVar, copy_context
from dataclasses import replace
from datetime import timedelta
from functools import partial
from typing import Any

from celery import canvas, states
from celery.app.task import Context
from celery.exceptions import (
    Ignore,
    Reject,
    Retry,
    SoftTimeLimitExceeded,
    TaskPredicate,
    TaskRevokedError,
)
from celery.utils.time import maybe_iso8601, maybe_make_aware
from kombu.exceptions import (
    EncodeError,
    OperationalError,
    SerializationError,
    SerializerNotInstalled,
)

from celery_sagas.api.addresses import ReportTo
from celery_sagas.api.calls import BackOff, wait_after
from celery_sagas.api.errors import InvalidArgument
from celery_sagas.api.times import utc_now
from celery_sagas.broker import callbacks, canvases, capture, exact, inbox, patches, signatures
from celery_sagas.broker.diverting import divert
from celery_sagas.broker.following import FollowedTasks, report_errors, retry_options
from celery_sagas.broker.signatures import FAILED_TASK, SUCCEEDED_TASK
from celery_sagas.broker.workflow_signatures import is_workflow
from celery_sagas.engine import crash
from celery_sagas.engine.canvas import Line
from celery_sagas.engine.recovery import logger, summary
from celery_sagas.engine.reports import Failure
from celery_sagas.runtime import Runtime
from celery_sagas.tasks import runs
from celery_sagas.tasks.runs import NextRun, Permit, Run
from celery_sagas.worker import awaiting
from celery_sagas.worker.leases import Leases, Success
from celery_sagas.worker.results import outcome_of
from celery_sagas.worker.running import Cancellation, cancellation
from celery_sagas.worker.tickets import Ticket, run_of

# How long a copy waits when it can neither run nor be dropped.
_POSTPONEMENT = 2.0
# The permits of a task that may run, and whose job the database follows.
_KNOWN = "leased", "done", "replaced"
_CHAIN_ENDED = Failure("A task ended its chain early, so that has no result.", is_final=True)

_current: ContextVar["Delivery | None"] = ContextVar("followed_task", default=None)
# What a coroutine raised, if it was awaited only after its task's body had returned it.
raised_by_body: ContextVar[Exception | None] = ContextVar("raised_by_body", default=None)


class Deferred(Ignore):  # type: ignore[misc]
    """A workflow's task has stored its continuation, and given up its lease."""


class _Unsent(BaseException):
    """The broker did not take what follows a workflow.

    Celery's tracer would store an ``Exception`` as the task's failure.
    """


def is_reported_here(request: Any) -> bool:
    """Return whether this thread is running the task, and will report its end."""
    delivery = _current.get()
    return delivery is not None and delivery.task_id == request.id and delivery.reports


def lease_of(task: Any) -> Run | None:
    """Return the run for which this thread holds the task's lease, if it holds one."""
    delivery = delivery_of(task)
    return delivery.leased_run if delivery else None


def await_body(task: Any, coroutine: Any, variables: Variables | None) -> Any:
    variables = variables or copy_context()
    try:
        return awaiting.complete(task, coroutine, variables)
    except Exception as error:
        if not patches.has_autoretry(task):
            raise
        variables = variables.copy()
        variables.run(raised_by_body.set, error)
    # The wrapper that ``autoretry_for`` puts around the body has yet to see the error.
    return variables.run(task.run)


def delivery_of(task: Any) -> "Delivery | None":
    delivery = _current.get()
    return delivery if delivery and delivery.task is task and not task.request.is_eager else None


def note_published(body: Any, headers: Any, exchange: Any, routing_key: Any, **_: Any) -> None:
    if (delivery := _current.get()) and (fields := _fields(body, headers)).get(
        "id"
    ) == delivery.task_id:
        delivery.published = fields | {"queue": None if exchange else routing_key}


def _fields(body: Any, headers: Any) -> dict[str, Any]:
    """Return a task message's fields, as the first protocol has them."""
    if isinstance(body, dict):
        return body
    return {**headers, **body[2], "args": body[0], "kwargs": body[1]}


class Delivery:
    """After ``run``, the caller must store its ``success``, if it has one."""

    def __init__(self, task: Any, task_id: str, address: ReportTo, request: Any) -> None:
        self.task, self.task_id = task, task_id
        self.has_entered = False
        self.success: Success | None = None
        # The context variables that the task's body was called with.
        self.variables: Variables | None = None
        # The last message that the task has published under its own id.
        self.published: dict[str, Any] | None = None
        self._retry_options: dict[str, Any] = {}
        self._app, self._address, self._request = task.app, address, request
        self._codec = FollowedTasks(task.app)
        self._permit = Permit("unleased")
        self._lease: tuple[Leases, Run] | None = None
        # If it runs inline: where the broker would have had it.
        self._inline_for: Line | None = None
        self._has_returned = self._is_replaced = False
        # It is read now, since Celery 5.5 takes the next task out of the chain as it sends that.
        self._has_successor = bool(request.get("chain") or request.get("chord"))
        self._failure: Failure | None = None
        self._back_off: BackOff | None = None
        # The callback that would have carried the result through the broker.
        self._callback = _success_callback(request.get("callbacks"))

    @property
    def reports(self) -> bool:
        return self._lease is not None or self._failure is not None

    @property
    def leased_run(self) -> Run | None:
        return self._lease[1] if self._lease else None

    def take_lease(self, leases: Leases, ticket: Ticket, args: Any, kwargs: Any) -> None:
        run = run_of(ticket, self._address, self.task_id, self._request.get("retries") or 0)
        postpone = partial(self._postpone, args, kwargs)
        self._permit = leases.take(run, postpone, has_database=ticket["has_database"])
        if self._permit.verdict == "leased":
            self._lease = leases, run
            crash.reach("leased", [run])
        elif self._permit.verdict == "busy" and self._has_successor:
            # This copy of the canvas may be the only one that can go on when that run has ended.
            with suppress(Exception):
                postpone()

    def keep_lease(self, leases: Leases, run: Run, line: Line) -> None:
        """Take on an inline call, whose lease is held already and which has no message."""
        self._permit, self._lease, self._inline_for = Permit("leased"), (leases, run), line

    def run(self, tracer: Any, args: Any, kwargs: Any) -> Any:
        permit, request = self._permit, self._request
        if permit.verdict in ("busy", "barred") or (
            permit.verdict == "failed" and not self._is_revived()
        ):
            return patches.ignored("This is a spare or cancelled copy of the task.")
        if self._lease and permit.retries > self._lease[1].retries:
            request["retries"] = permit.retries
            args, kwargs = (
                exact.loads(self._app, permit.stored) if permit.stored else (args, kwargs)
            )
        watched = self._lease and Cancellation(partial(Leases.is_cancelled, *self._lease))
        tokens = _current.set(self), cancellation.set(watched)
        progress = self._lease and self._lease[0].progress.following(self.task, self._lease[1])
        try:
            with (
                divert(self._app.amqp, "send_task_message", self._publish),
                divert(self.task, "signature_from_request", self._note_retry),
                progress or nullcontext(),
            ):
                traced = tracer(self.task_id, args, kwargs, request)
        except _Unsent as error:
            return self._run_later(str(error))
        except Exception as error:
            self._end(states.REJECTED if isinstance(error, Reject) else states.FAILURE, error)
            raise
        finally:
            _current.reset(tokens[0])
            cancellation.reset(tokens[1])
        self._end(*patches.state_of(traced))
        return traced

    def call(self, code: Any, args: Any, kwargs: Any) -> Any:
        self.has_entered, permit, request = True, self._permit, self.task.request
        if permit.verdict == "done":
            request.callbacks = []
            return exact.loads(self._app, permit.stored or b"null")
        if permit.verdict == "replaced":
            return self.task.replace(signatures.load(self._app, permit.stored or b"null"))
        had_chain = bool(request.chain)
        try:
            result = code(*args, **kwargs)
            if inspect.iscoroutine(result):
                result = await_body(self.task, result, self.variables)
        except asyncio.CancelledError as error:
            self._failure = callbacks.failure_of(error, self._address)
            # The tracer would take anything but an Exception for the end of its process.
            raise TaskRevokedError("The task was cancelled while it ran.") from error
        except TaskPredicate:
            raise
        except Exception as error:
            self._note_error(error)
            raise
        self._has_returned = True
        if had_chain and not request.chain:
            self._failure = _CHAIN_ENDED
        if self._callback and (self._lease or self._next_run(states.SUCCESS)):
            request.callbacks = [e for e in request.callbacks or () if e["task"] != SUCCEEDED_TASK]
        return result

    def replace(self, replace: Any, signature: Any) -> Any:
        """Make every task of the replacement a member of the job, before it is published."""
        request, address = self.task.request, self._address
        signature = canvases.storable(canvas.maybe_signature(signature, app=self._app))
        if not list(canvases.tasks(signature)) and signature.subtask_type != "group":
            return replace(signature)
        if isinstance(canvases.last(signature), canvas.group):
            signature |= self._app.tasks["celery.accumulate"].s(index=0)
        last = canvases.last(signature)
        last.options["task_id"] = self.task_id
        canvases.fix_ids(signature)
        if self._lease:
            # If it is lost, it is published again from outside this task's context.
            self._codec.run_hooks(signature)
        generation = self._permit.generation or self._hand_over(signature)
        for task in canvases.tasks(signature):
            report_errors(task, address | {"generation": generation if task is last else 0})
        errbacks = request.errbacks
        request.errbacks = [each for each in errbacks or () if each["task"] != FAILED_TASK]
        try:
            self._is_replaced = True
            for other in map(self._app.signature, capture.sent_with(signature)):
                with capture.as_captured(self._app, other):
                    other.apply_async()
            with capture.as_captured(self._app, signature):
                return replace(signature)
        except Exception as error:
            self._is_replaced = isinstance(error, Ignore)
            raise
        finally:
            request.errbacks = errbacks

    def _publish(self, send: Any, producer: Any, name: str, message: Any, /, **options: Any) -> Any:
        """Publish a message from inside the task.

        One that carries this job on, and that the broker does not take, is left to be found as
        lost. Celery would fail the task, and its retry, replacement or successor would never run.
        """
        try:
            return send(producer, name, message, **options)
        except (SerializationError, SerializerNotInstalled, SoftTimeLimitExceeded):
            raise
        # In an outage, kombu does not raise only its OperationalError.
        except Exception as error:
            fields = _fields(message.body, message.headers)
            address = callbacks.address_in(fields.get("errbacks")) or {}
            if self._permit.verdict not in _KNOWN or address.get("job") != self._address["job"]:
                is_outage = isinstance(
                    error, (OperationalError, *producer.connection.connection_errors)
                )
                if is_outage and self._lease and self._has_returned and is_workflow(self.task):
                    raise _Unsent(summary(error)) from error
                raise
            names = name, fields["id"], summary(error)
            logger.warning("%s %s could not be published, and will be later. %s", *names)
            if fields["id"] == self.task_id:
                self.published = fields | {"queue": None}
            return None

    def _note_retry(self, make_signature: Any, /, *args: Any, **options: Any) -> Any:
        if "retries" in options and delivery_of(self.task):
            self._retry_options = retry_options(options)
        return make_signature(*args, **options)

    def _run_later(self, problem: str) -> Any:
        """Have a workflow's result passed on again, which repeats none of its work."""
        assert self._lease is not None
        leases, run = self._lease
        logger.warning("What follows %s will be published later. %s", self.task_id, problem)
        again = NextRun(run.retries, is_published=False)
        leases.store(run, lambda runtime: runs.requeue(runtime, run, again))
        return patches.ignored(problem)

    def _hand_over(self, replacement: Any) -> int:
        """Returns the generation that the task which takes over this one's id is to have."""
        if self._lease is None:
            return int(self._address.get("generation", 0))
        leases, run = self._lease
        steps, stored = (
            self._codec.steps(replacement),
            self._stored_form(self._codec.dumps, replacement),
        )
        leases.store(run, lambda runtime: runs.replace_task(runtime, run, steps, stored))
        return run.generation + bool(stored)

    def back_off(self, asked: BackOff) -> None:
        """If the task has a limit to wait for, have Celery see a retry and not a failure."""
        if self._lease and "limit" in self._address:
            self._back_off = asked
            raise Retry(when=asked.delay.total_seconds()) from asked

    def _note_error(self, error: Exception) -> None:
        """If its policy has another attempt, Celery must see a retry and not a failure."""
        if isinstance(error, BackOff):
            self.back_off(error)
        self._failure = failure = callbacks.failure_of(error, self._address)
        wait = wait_after(self._permit.failures + 1, self._address.get("retry"))
        if self._lease and wait is not None and not (failure.is_final or self.published):
            raise Retry(exc=error, when=wait.total_seconds()) from error

    # How it ended

    def _end(self, state: str, value: Any) -> None:
        is_handed_on = self._is_replaced or isinstance(value, Deferred)
        if is_handed_on or self._permit.verdict in ("done", "replaced", "failed"):
            return
        if state == states.SUCCESS and not self.has_entered:
            # The tracer found the task's success in the result backend.
            value = self.task.AsyncResult(self.task_id).result
        following = self._next_run(state, value)
        failure = None if following else self._failure_in(state, value)
        if self._lease:
            leases, run = self._lease
            crash.reach("ran", [run])
            if run.is_last and not (following or failure):
                self.success = self._success(leases.runtime, run, value)
                return
            if leases.store(run, partial(self._store, run, following, failure, value)):
                return
            if not (following or failure):
                self._call_back(value)
        # Where this thread does not report, the error callback has, unless Celery calls none.
        if failure and (self.reports or state == states.IGNORED):
            callbacks.send_failure(self._app, self._address, self.task_id, failure)

    def _success(self, runtime: Runtime, run: Run, value: Any) -> Success:
        serializer = str((self._callback or {}).get("options", {}).get("serializer", "json"))
        outcome = outcome_of(runtime, self._app, run.address, value, serializer, is_delivered=False)
        return Success(run, outcome, partial(self._call_back, value))

    def _call_back(self, value: Any) -> None:
        if self._callback:
            self._app.signature(self._callback).apply_async((value,))

    def _store(
        self,
        run: Run,
        following: NextRun | None,
        failure: Failure | None,
        value: Any,
        runtime: Runtime,
    ) -> None:
        if following and self._back_off and not self.published:
            runs.back_off(runtime, run, self._back_off)
        elif following:
            runs.requeue(runtime, run, following._replace(line=following.line or self._inline_for))
        elif failure and run.is_last and self._has_returned and isinstance(value, EncodeError):
            inbox.accept_lost_result(runtime, self._address, f"{value}.")
        elif failure:
            runs.fail(runtime, run, failure)
        else:
            serializer = signatures.result_serializer(self._app, {"task": self.task.name})
            dumps = partial(exact.dumps, self._app, serializer=serializer)
            runs.succeed(
                runtime, run, self._stored_form(dumps, value) if self._has_successor else None
            )

    def _next_run(self, state: str, value: Any = None) -> NextRun | None:
        """Return what the task has arranged for itself, if that is to run again."""
        fields, retries = self.published, self._request.get("retries") or 0
        if fields and (state == states.RETRY or callbacks.address_in(fields.get("errbacks"))):
            eta = fields.get("eta") and maybe_make_aware(
                maybe_iso8601(fields["eta"]), self._app.timezone
            )
            wait = max(eta - utc_now(), timedelta()) if eta else timedelta()
            serializer = signatures.serializer_of(self._app, {"task": self.task.name})
            dumps = partial(exact.dumps, self._app, serializer=serializer)
            arguments = self._stored_form(dumps, [fields["args"], fields["kwargs"]])
            priority = (self._request.get("delivery_info") or {}).get("priority")
            priority = self._retry_options.get("priority", priority)
            line = fields["queue"] and self._codec.line(fields["queue"], priority)
            retries = max(fields.get("retries") or 0, retries)
            return NextRun(retries, wait, arguments, line or None, options=self._retry_options)
        if state == states.REJECTED and value.requeue:
            # Celery cannot give back a message that it has acknowledged.
            return NextRun(retries, is_published=bool(self.task.acks_late and not self._inline_for))
        return NextRun(retries) if state == states.RETRY and not self._failure else None

    def _failure_in(self, state: str, value: Any) -> Failure | None:
        if self._failure or state == states.SUCCESS:
            return self._failure
        if state == states.IGNORED:
            return callbacks.failure_of(Ignore(), self._address)
        failure = callbacks.failure_of(value, self._address)
        # The task itself succeeded, and what Celery does after that went wrong.
        return replace(failure, is_unknown=True, is_final=True) if self._has_returned else failure

    def _stored_form(self, dumps: Callable[[Any], bytes], value: Any) -> bytes | None:
        """Return the value's stored form, or None if it has none that fits."""
        with suppress(InvalidArgument, *exact.ERRORS):
            if (
                self._lease
                and len(kept := dumps(value)) <= self._lease[0].runtime.settings.max_bytes
            ):
                return kept
        return None

    def _is_revived(self) -> bool:
        """Whether an enqueued task that failed has come back from a dead-letter queue."""
        return "x-death" in self._request and not {"call", "limit"} & self._address.keys()

    def _postpone(self, args: Any, kwargs: Any) -> None:
        again = self.task.signature_from_request(Context(self._request, args=args, kwargs=kwargs))
        again.apply_async(countdown=_POSTPONEMENT, add_to_parent=False)


def _success_callback(links: Any) -> dict[str, Any] | None:
    return next((each for each in links or () if each["task"] == SUCCEEDED_TASK), None)
