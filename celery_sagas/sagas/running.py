"""What ``ctx`` does to the saga whose handler is running."""

from collections.abc import Iterable
from typing import Any

from celery_sagas.api.calls import CallOptions
from celery_sagas.api.errors import InvalidArgument
from celery_sagas.api.message import Message, check_message
from celery_sagas.api.scopes import Ending, Signature
from celery_sagas.calls.undos import SagaUndos
from celery_sagas.engine import journal, reports
from celery_sagas.engine.decide import Attempt
from celery_sagas.engine.effects import AskToEnd
from celery_sagas.engine.quoted_errors import without_quotes
from celery_sagas.engine.route import registered_saga
from celery_sagas.engine.rows import Address
from celery_sagas.sagas import endings
from celery_sagas.timeouts.changes import SagaTimeouts


class RunningSaga:
    def __init__(self, attempt: Attempt, address: Address, *, is_new: bool) -> None:
        saga = attempt.draft.sagas[address]
        self.saga_type, self.key = address
        self.id = saga.id
        self.is_new = is_new
        self.originator = saga.meta.originator
        self._attempt = attempt
        self._address = address
        if is_new:
            journal.note(attempt.draft, address, "started", attempt.cause)
        self._start = len(attempt.draft.effects)
        if not (is_new or attempt.timeout):
            journal.note(attempt.draft, address, "handled", attempt.cause)

    @property
    def timeouts(self) -> SagaTimeouts:
        return SagaTimeouts(self._attempt.draft, self._address, self._attempt.message_id)

    @property
    def calls(self) -> SagaUndos:
        return SagaUndos(self._attempt.draft, self._address)

    def call(
        self, target: Signature | Message, on_success: Any, on_failure: Any, options: CallOptions
    ) -> str:
        given = {"on_success": on_success, "on_failure": on_failure}
        names = {k: getattr(v, "__name__", v) for k, v in given.items() if v is not None}
        saga = registered_saga(self._attempt.draft.setup.registry, self.saga_type)
        for option, name in names.items():
            saga.outcome_handler(option, name)
        return self.calls.start(self._attempt.sender(), target, options, **names)

    def cancel_call(self, call_id: str) -> bool:
        return self.calls.cancel(call_id)

    def end(
        self, ending: Ending, given: Any, why: str = "", errors: Iterable[BaseException] = ()
    ) -> None:
        """Ask for the saga to end, for a reason that may quote some of the errors.

        ``given`` is a completion's result, or the message that an abort publishes.
        """
        asked, draft = self.ending(), self._attempt.draft
        if asked and asked.ending != ending:
            raise InvalidArgument("One handler called both ctx.complete and ctx.abort. Keep one.")
        stored: object
        if given is None:
            stored = asked.given if asked else None
        elif ending == "complete":
            stored = reports.result_of(given, draft.setup.settings.max_bytes)
        else:
            check_message(given)
            stored = endings.abort_message(self._attempt.sender(), draft, given)
        is_full = journal.is_full(draft, self.saga_type)
        shown = why if is_full else without_quotes(why, errors)
        draft.add(AskToEnd(ending, stored, shown or None, why or None))

    def ending(self) -> AskToEnd | None:
        """What the handler last asked for, outside any savepoint that it rolled back."""
        for effect in reversed(self._attempt.draft.effects[self._start :]):
            if type(effect) is AskToEnd:
                return effect
        return None

    def finish(self, asked: AskToEnd) -> None:
        cause = self._attempt.cause
        cause = cause._replace(reason=asked.why) if asked.why else cause
        ending = endings.SagaEnding(self._attempt.draft, self._address, cause, self._start)
        if asked.ending == "complete":
            ending.complete(asked.given)
        else:
            ending.abort(asked.given, asked.whole_reason)
