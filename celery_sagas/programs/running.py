"""What ``ctx`` does to the saga whose handler is running, and how that saga ends."""

from datetime import timedelta
from typing import Any

from celery_sagas.api.errors import InvalidArgument
from celery_sagas.api.history import Event
from celery_sagas.api.message import Message, check_message
from celery_sagas.api.scopes import Ending, ReplyTo, Signature
from celery_sagas.core.decide import Attempt
from celery_sagas.core.effects import Abort, AskToEnd, Record
from celery_sagas.core.route import known
from celery_sagas.core.rows import Address
from celery_sagas.features.calls import SagaCalls
from celery_sagas.features.outcomes import failure_in_brief
from celery_sagas.features.timeouts import SagaTimeouts


class RunningSaga:
    def __init__(self, attempt: Attempt, address: Address, *, is_new: bool) -> None:
        saga = attempt.draft.sagas[address]
        self.saga_type, self.key = address
        self.id = saga.id
        self.is_new = is_new
        self.originator: ReplyTo | None = saga.meta.get("originator", {})
        self._attempt = attempt
        self._address = address
        if is_new:
            attempt.draft.add(self._record("started"))
        self._start = len(attempt.draft.effects)
        if not (is_new or attempt.timeout):
            attempt.draft.add(self._record("handled"))

    @property
    def timeouts(self) -> SagaTimeouts:
        return SagaTimeouts(self._attempt.draft, self._address, self._attempt.message_id)

    def call(
        self,
        signature: Signature,
        on_success: Any,
        on_failure: Any,
        undo: Signature | None,
        timeout: timedelta | None,
    ) -> str:
        given = {"on_success": on_success, "on_failure": on_failure}
        names = {k: getattr(v, "__name__", v) for k, v in given.items() if v is not None}
        saga = known(self._attempt.draft.setup.registry.saga(self.saga_type), self.saga_type)
        for option, name in names.items():
            saga.outcome_handler(option, name)
        return SagaCalls(self._attempt, self._address).start(signature, names, undo, timeout)

    def end(self, ending: Ending, then: Message | None) -> None:
        asked = self.ending()
        if asked and asked.ending != ending:
            raise InvalidArgument("One handler called both ctx.complete and ctx.abort. Keep one.")
        farewell = asked.then if asked else None
        if then is not None:
            check_message(then)
            farewell = SagaCalls(self._attempt, self._address).farewell(then)
        self._attempt.draft.add(AskToEnd(ending, farewell))

    def ending(self) -> AskToEnd | None:
        """What the handler last asked for, outside any savepoint that it rolled back."""
        own = reversed(self._attempt.draft.effects[self._start :])
        return next((effect for effect in own if isinstance(effect, AskToEnd)), None)

    def finish(self, ending: AskToEnd) -> None:
        """End the saga. The entry for its ending takes the place of the "handled" one."""
        attempt, draft = self._attempt, self._attempt.draft
        had_timeouts = self.timeouts.end(self._start) or attempt.timeout is not None
        if ending.ending == "complete":
            SagaCalls(attempt, self._address).complete(report=had_timeouts)
        else:
            draft.add(Abort(self._address, ending.then))
            draft.add(self._record("aborted", had_timeouts))
            SagaCalls(attempt, self._address).continue_abort()

    def _record(self, event: Event, reported: bool = False) -> Record:
        row = self._attempt.row
        cause: dict[str, Any] = {"type": row.type, "message_id": row.message_id}
        if (row.kind, row.type) == ("outcome", "TaskFailed"):
            cause["reason"] = failure_in_brief(row.body)
        return Record(self._attempt.draft.change(event, self._address, **cause), reported)
