"""Step three, decide: run a row's inputs through their programs, adding effects to the draft."""

from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from functools import partial
from types import MappingProxyType
from typing import Any, Protocol

from celery_sagas.api.addresses import ReplyTo
from celery_sagas.api.context import Context
from celery_sagas.api.errors import InvalidArgument, Rejected, SagasError
from celery_sagas.api.message import Message, check_message
from celery_sagas.api.scopes import Headers, SagaScope
from celery_sagas.api.timeouts import Timeout
from celery_sagas.api.times import When
from celery_sagas.engine import asks, expiry, journal, recovery, reports
from celery_sagas.engine.draft import Draft
from celery_sagas.engine.effects import Finish
from celery_sagas.engine.meta import Ask, CallMeta
from celery_sagas.engine.ports import Guard
from celery_sagas.engine.route import Input, Routed, receiver_name
from celery_sagas.engine.rows import Address, Cause, but
from celery_sagas.engine.sender import Sender, passed_on
from celery_sagas.engine.task_context import with_context

_NO_CALL = CallMeta()

# The message that this thread or greenlet is handling.
current_attempt: ContextVar["Attempt | None"] = ContextVar("celery_sagas.attempt", default=None)
# Set while code runs that may have no effect of its own. It is told what was tried, and raises.
on_direct_effect: ContextVar[Callable[[str], None] | None] = ContextVar(
    "celery_sagas.on_direct_effect", default=None
)


class RunAlone(BaseException):
    """The batch took a short cut that this handler would notice. No handler may catch it."""


class Program(Protocol):
    """Anything that can take an input: a class saga, a workflow or a plain handler."""

    def refusal(self, attempt: "Attempt", input: Any) -> str | None:
        """Why the row belongs in the failed list, before any of users' code has run."""

    def step(self, attempt: "Attempt", input: Any) -> str | None:
        """Add effects to ``attempt.draft``. Returns why the row belongs in the failed list."""


def decide(attempt: "Attempt", program_for: Callable[[Input], Program]) -> None:
    """Run one row's inputs. The last effect that is added says what becomes of the row."""
    draft, routed = attempt.draft, attempt.routed
    row, steps = routed.row, [(program_for(each), each) for each in routed.inputs]
    problem = None

    def step_all(_: Context) -> None:
        if len(steps) == 1:
            steps[0][0].step(attempt, steps[0][1])
            return
        for n, (program, each) in enumerate(steps):
            addresses = getattr(each, "addresses", ())
            attempt.offer(receiver_name(n, each), addresses, partial(program.step, attempt, each))

    token, ask = current_attempt.set(attempt), row.meta.ask
    try:
        if ask and asks.is_withdrawn(draft, ask):
            asks.answer(draft, ask, "withdrawn")
            ask = None
        elif expiry.has_expired(row, draft.now):
            expiry.record(draft, row, routed.addresses)
            ask = None
        elif routed.refusal:
            recovery.fail_parent(draft, row, routed.refusal)
        elif not steps:
            journal.note(draft, Address("", row.type), "unreceived", attempt.cause, body=row.body)
        elif routed.message is None:
            problem = steps[0][0].step(attempt, steps[0][1])
        elif not (row.held and (problem := steps[0][0].refusal(attempt, steps[0][1]))):
            attempt.run(routed.message, step_all)
        draft.report()
        attempt.flush(last=True)
    finally:
        current_attempt.reset(token)
        attempt.close()
    if problem is not None:
        recovery.park(draft, but(row, attempts=row.attempts + 1), problem, None, routed.addresses)
        return
    if ask:
        _answer(attempt, ask)
    draft.add(Finish(row))


def _answer(attempt: "Attempt", ask: Ask) -> None:
    draft = attempt.draft
    if not (attempt.is_open or attempt.has_run):
        why = "its key has had its run" if "starts" in ask else "it has no live saga"
        asks.fail(draft, ask, f"was not handled: {why}.")
    elif not attempt.is_open:
        asks.conclude(draft, ask, "was handled")
    elif asks.queue(draft, ask):
        return
    # An ask with several shares cannot be withdrawn: dropping the first share would delete
    # the withdrawal, and the others would then be handled.
    elif (attempt.has_run or attempt.shares > 1) and ask["id"] not in draft.answers:
        asks.answer(draft, ask, "begun")


class Attempt:
    """One try at one row: what stands behind a ``Context``."""

    def __init__(self, draft: Draft, routed: Routed, guard: Guard) -> None:
        self.draft = draft
        self.routed = routed
        self.guard = guard
        # Set if an earlier row of the batch has changed its workflow, and must commit first.
        self.inherits = False
        # Whether any handler has run; and whether one may yet take the row up, or reply to it.
        self.has_run = self.is_open = False
        # How many sagas the row has been put aside for.
        self.shares = 0
        # What the journal calls this saga's step; and, for an outcome, the meta of its call.
        self.event = "handled"
        self.call_meta = _NO_CALL
        self._first_effect = len(draft.effects)
        self.row = row = routed.row
        self.now = draft.now
        self.message_id = row.message_id
        self.headers: Mapping[str, str] = MappingProxyType(row.headers)
        failed = row.type == "TaskFailed" and row.kind == "outcome"
        why = reports.failure_summary(row.body) if failed else None
        self.cause = Cause(row.type, row.message_id, None, why)
        self.timeout: Timeout | None = None
        self.running: SagaScope | None = None
        self.context = Context(self)
        self._session: Any = None
        self._over = False

    def fires(self, timeout: Timeout) -> None:
        self.timeout, self.cause = timeout, Cause(self.row.type, self.message_id, None, None, True)

    def run(self, message: Message, receivers: Callable[[Context], None]) -> None:
        """Run a message's receivers inside the middleware."""
        if not self.draft.setup.registry.middleware:
            receivers(self.context)
            self.draft.report()
            return
        outcomes: list[Exception | None] = []

        def innermost() -> None:
            if outcomes:
                raise SagasError("Middleware called call_next twice. To try again, raise.")
            outcomes.append(None)
            try:
                receivers(self.context)
                self.draft.report()
            except Exception as error:
                outcomes[0] = error
                raise

        call_next: Callable[[], None] = innermost
        for middleware in reversed(self.draft.setup.registry.middleware):
            call_next = partial(middleware, message, self.context, call_next)
        call_next()
        # Half of a handler's work must not commit because middleware hid its error.
        if outcomes and outcomes[0] is not None:
            raise outcomes[0]
        if not outcomes:
            recovery.fail_parent(
                self.draft, self.row, f"{self.row.type} was skipped by middleware."
            )

    def offer(self, receiver: str, sagas: Sequence[Address], step: Callable[[], object]) -> None:
        """Give a message to one of its several receivers, unless that one has rejected it."""
        if (reason := self.row.meta.rejections.get(receiver)) is not None:
            recovery.note_rejection(self.draft, self.row, sagas, reason)
            return
        try:
            step()
        except Rejected:
            self.routed.rejecter = self.routed.rejecter or receiver
            raise

    def call(self, function: Callable[..., object], *arguments: object) -> None:
        """Run one handler, and see that it has left the transaction whole."""
        self.has_run = True
        function(*arguments, self.context)
        self.flush()

    def flush(self, *, last: bool = False) -> None:
        if self._session is not None:
            self._session.flush()
            if last:
                self._session.finish()
        self.guard.check()

    def close(self) -> None:
        self._over = True
        # Break the reference cycles: collecting them would take a tenth of a worker's time.
        del self.context
        self.running = None
        if self._session is not None:
            self._session.close()

    def saga(self, method: str) -> SagaScope:
        self._check_not_over()
        if self.running is None:
            raise InvalidArgument(
                f"ctx.{method} needs a live saga, and this handler has none. A plain handler can "
                "use ctx.send(..., delay=...) and ctx.enqueue instead."
            )
        return self.running

    def sender(self) -> Sender:
        self._check_not_over()
        saga = self.running
        origin = Address(saga.saga_type, saga.key).instance(saga.id) if saga else None
        return Sender(self.draft.setup, self.draft.add, self._inherited(), origin, self._in_draft)

    def _in_draft(self, work: Callable[[Draft], str]) -> str:
        """Do work whose statements are the engine's own, though a workflow's code asked for it."""
        token = on_direct_effect.set(None)
        try:
            return work(self.draft)
        finally:
            on_direct_effect.reset(token)

    def passed_headers(self) -> dict[str, str]:
        """Return the headers that are copied to whatever this message causes."""
        return passed_on(self.draft.setup, self._inherited())

    def _inherited(self) -> Mapping[str, str]:
        """Return the message's headers, with the running saga's context in place of its own."""
        if (saga := self.running) is None:
            return self.headers
        meta = self.draft.sagas[Address(saga.saga_type, saga.key)].meta
        return with_context(self.headers, meta.context)

    def session(self) -> Any:
        self._check_not_over()
        if self._session is None:
            self._session = self.guard.session()
        return self._session

    def use_session(self, session: Any) -> None:
        """Make a framework's session, on this transaction's connection, the context's own."""
        self.guard.protect()
        self._session = session

    def require_first_in_batch(self) -> None:
        """Raise ``RunAlone`` if a read now would miss the work of the batch's earlier rows."""
        if self._first_effect:
            raise RunAlone

    def reply(self, message: Message, due: When | None, headers: Headers) -> str:
        sender, ask = self.sender(), self.row.meta.ask
        check_message(message)
        saga = Address(self.running.saga_type, self.running.key) if self.running else None
        if ask and due is None and asks.reply(self.draft, ask, message, saga):
            return self.message_id
        return sender.reply(message, self._reply_address(), due, headers)

    def _reply_address(self) -> ReplyTo | None:
        if self.row.kind in ("timeout", "outcome", "control"):
            raise InvalidArgument(
                f"A {self.row.kind} has no sender to reply to. Use ctx.reply_to_originator."
            )
        return self.row.meta.reply_to

    def _check_not_over(self) -> None:
        if self._over:
            raise SagasError("This context's message has been handled. Use sagas.send instead.")
