"""Doing what workers would, on a virtual clock: each piece of work at its due time."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime, timedelta

from celery_sagas.api.errors import SagasError
from celery_sagas.engine.rows import StoredMessage
from celery_sagas.runtime import Runtime
from celery_sagas.tasks import admission, losses
from celery_sagas.testing.recorder import Recorder
from celery_sagas.testing.stubs import Stubs
from celery_sagas.testing.views import Instances
from celery_sagas.worker.claim import Claim
from celery_sagas.worker.dispatcher import Dispatcher
from celery_sagas.worker.loop import Loop
from celery_sagas.worker.upkeep import Upkeep

# A chain of messages that takes no time is called a loop at this fraction of max_steps.
_CHAIN_SHARE = 10


class EndlessLoop(SagasError):
    """Raised by a harness whose sagas keep making work for themselves."""


@dataclass
class VirtualClock:
    now: datetime

    def __call__(self) -> datetime:
        return self.now


class Driver(Loop):
    def __init__(self, runtime: Runtime, recorder: Recorder, clock: VirtualClock) -> None:
        super().__init__(runtime)
        self.pace.seconds_each = 0.0
        self.recorder = recorder
        self.clock = clock
        self.stubs = Stubs(runtime, recorder)
        self.dispatcher = Dispatcher(runtime)
        self.instances = Instances(runtime)
        self.raise_errors = True
        self.max_steps = 10_000
        # Whether what handlers send needs no receiver, as when one saga is tested alone.
        self.lacks_receivers = False
        self.down_until: datetime | None = None
        self._busy = False
        # Async senders wake it from several threads.
        self._turn = threading.RLock()
        self._keeps_all_until = clock.now + timedelta(seconds=runtime.settings.retention)
        self._from_handlers: set[str] = set()
        # How many messages led to each one since the clock last moved.
        self._depths: dict[str, int] = {}

    def woken(self) -> None:
        __tracebackhide__ = True
        with self._turn:
            if not self._busy:
                self.run_until(self.clock.now)

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Ignore wake-ups, because the caller is doing the work."""
        before, self._busy = self._busy, True
        try:
            yield
        finally:
            self._busy = before

    def run_until(self, end: datetime) -> None:
        __tracebackhide__ = True
        if self.runtime.attempt():
            raise SagasError("A handler cannot run the harness or move its clock. Only a test can.")
        if self.down_until is not None:
            self.move_to(min(end, self.down_until))
            if end < self.down_until:
                return
            self.down_until = None
            self.recorder.note("the workers are back")
        with self.paused():
            steps = 0
            while (did := self._next(end)) is not None:
                steps += did
                self.raise_first_error()
                if steps > self.max_steps:
                    raise self._loop(f"More than {self.max_steps:,} steps were taken in one call")
            self.move_to(end)

    def wait(self, seconds: float, is_over: Callable[[], bool]) -> None:
        """Let time pass for an asker, one piece of work after another."""
        __tracebackhide__ = True
        end = self.clock.now + timedelta(seconds=seconds)
        if self.down_until is not None:
            self.run_until(min(end, self.down_until))
        with self._turn, self.paused():
            while not is_over():
                if self.down_until is not None or self._next(end, is_watched=True) is None:
                    self.move_to(end)
                    self.recorder.note("the wait gave up. A call with no stub gets no outcome")
                    return
                self.raise_first_error()

    def recover(self) -> None:
        self.stubs.expiries = [at for at in self.stubs.expiries if at > self.clock.now]
        while losses.recover_expired(self.runtime):
            pass

    def move_to(self, moment: datetime) -> None:
        if moment > self.clock.now:
            self.clock.now = moment
            self._depths.clear()
            if moment > self._keeps_all_until:
                self.instances.remember(self.recorder.ended)
                self.recorder.ended.clear()
                while self.dispatcher.prune():
                    pass

    def raise_first_error(self) -> None:
        __tracebackhide__ = True
        errors, self.recorder.errors = self.recorder.errors, []
        if errors and self.raise_errors:
            raise errors[0]

    def handle(self, claim: Claim, rows: list[StoredMessage]) -> bool:
        depth = 1 + max(self._depths.get(row.message_id, 0) for row in rows)
        if unreceived := [row for row in rows if self.has_no_receiver(row)]:
            self.runtime.transact(
                lambda store: store.messages.delete([row.seq for row in unreceived])
            )
        self.recorder.new_ids.clear()
        more = super().handle(claim, [row for row in rows if row not in unreceived])
        self._depths.update(dict.fromkeys(self.recorder.new_ids, depth))
        self._from_handlers.update(self.recorder.new_ids)
        if depth > max(self.max_steps // _CHAIN_SHARE, 1):
            raise self._loop(f"{depth:,} messages each caused the next, with no time passing")
        return more

    def _next(self, end: datetime, *, is_watched: bool = False) -> bool | None:
        """Do the next thing that is due by ``end``, if any. Returns whether it was a step."""
        admitted = admission.admit(self.runtime)
        self.stubs.start(self.clock.now)
        answers, expiries = self.stubs.answers(), self.stubs.expiries
        with self.runtime.connect() as store:
            survey = Upkeep(store.sql).survey()
        later = survey.waiting_timeout, survey.outbox, survey.scheduled
        dispatch = [at for at in (*later, admitted.again) if at]
        due = [
            at for at in (*dispatch, *expiries, survey.message, *(a.at for a in answers[:1])) if at
        ]
        if not due or min(due) > end:
            return None
        self.move_to(min(due))
        now = self.clock.now
        if answers and answers[0].at <= now:
            self.stubs.give(answers[0], gradually=is_watched)
            return False
        if expiries and min(expiries) <= now:
            self.recover()
            return False
        if dispatch and min(dispatch) <= now:
            self.dispatcher.tick()
            return False
        self.step()
        return True

    def has_no_receiver(self, row: StoredMessage) -> bool:
        """Whether a handler sent it for a receiver that the test has left out."""
        if not (
            self.lacks_receivers and row.kind == "message" and row.message_id in self._from_handlers
        ):
            return False
        registry = self.runtime.registry
        cls = registry.message_class(row.type)
        return not (cls and registry.receivers(cls))

    def _loop(self, symptom: str) -> EndlessLoop:
        return EndlessLoop(
            f"{symptom}, so a saga seems to loop for ever. If it does end, give the harness a "
            f"max_steps above {self.max_steps:,}. It last did this:\n"
            + self.recorder.timeline.text(10)
        )
