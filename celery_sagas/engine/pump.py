"""What a woken worker does: claim the oldest ready rows and handle them, for a short while."""

import time

from celery_sagas.api.ids import new_id
from celery_sagas.core import crash
from celery_sagas.core.rows import StoredMessage
from celery_sagas.engine import recovery, relay
from celery_sagas.engine.claim import Claim
from celery_sagas.engine.experience import Experience
from celery_sagas.engine.runtime import Runtime, logger
from celery_sagas.store.faults import fault_of

# Then the pool slot goes back to the app's own tasks.
_TURN_SECONDS = 0.5


class Pump:
    def __init__(self, runtime: Runtime) -> None:
        self.runtime = runtime
        self._experience = Experience()

    def work(self, outbox: bool = False) -> None:
        """One wake-up's turn. An outage ends it quietly: the dispatcher wakes us again."""
        deadline = time.monotonic() + _TURN_SECONDS
        try:
            if outbox:
                self._relay()
            while self.step():
                if time.monotonic() > deadline:
                    self.runtime.publisher.wake()
                    return
        except Exception as error:
            if fault_of(error) is None:
                raise
            logger.warning("Messages wait for the database: %s", summary(error))

    def step(self) -> bool:
        """Claim and handle once. Returns whether more is likely to be ready."""
        runtime = self.runtime
        self._experience.take_back_deaths(runtime)
        token, size = new_id(), self._experience.claim_size(runtime.settings.batch_size)
        rows = self._claim(token, size)
        if not rows:
            return False
        crash.reach("claimed", rows)
        full = len(rows) == size
        if full:
            runtime.publisher.wake()
        claim = self.handle(token, rows)
        return full or claim.made_ready or claim.handed_back

    def handle(self, token: str, rows: list[StoredMessage]) -> Claim:
        claim = Claim(self.runtime, self._experience, token)
        claim.run(rows)
        if claim.handed_back:
            self.runtime.publisher.wake()
        if claim.filled_outbox:
            self._relay()
        return claim

    def _claim(self, token: str, size: int) -> list[StoredMessage]:
        idle = self.runtime.settings.idle_timeout
        # A test's clock does not run on while the machine is slow.
        lease = recovery.LEASE if self.runtime.clock else self._experience.lease()
        with self.runtime.brief() as store, store.bounded_brief(idle):
            return store.messages.claim_now(token, size, lease)

    def _relay(self) -> None:
        if relay.publish_due(self.runtime):
            self.runtime.publisher.wake(outbox=True)


def summary(error: BaseException) -> str:
    """One line about an outage, with none of the statement or its parameters."""
    cause = getattr(error, "orig", None) or error
    return f"{type(cause).__name__}: {str(cause).strip().partition(chr(10))[0]}"
