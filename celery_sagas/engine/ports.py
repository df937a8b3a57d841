"""What the engine is given, so that workers, frameworks and tests can all run the same one."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from celery_sagas.api.context import Signature
from celery_sagas.api.history import Change
from celery_sagas.api.times import When
from celery_sagas.core.rows import OutboxRow, StoredMessage

if TYPE_CHECKING:
    from celery_sagas.engine.mail import Mail


class Publisher(Protocol):
    def wake(self, outbox: bool = False) -> None:
        """Have a worker look for ready messages, and at the outbox if asked. Never blocks."""

    def wake_at(self, deadline: float) -> None:
        """Wake a worker when ``time.monotonic()`` reaches the deadline. Never blocks."""

    def connect(self) -> None:
        """Raise ``BrokerUnavailable`` if publishing cannot work now."""

    def publish(self, row: OutboxRow) -> None:
        """Return once the broker has the row. Only ``BrokerUnavailable`` spends no attempt."""

    def close(self) -> None: ...


class PreparedTask(NamedTuple):
    id: str
    name: str
    body: bytes
    # From its countdown or eta, which is waited for in the database.
    due: When | None


class TaskCodec(Protocol):
    def capture(self, signature: Signature, *, called: bool = False) -> bytes:
        """Check a signature and give its JSON. A ``called`` one must have a single outcome."""

    def name(self, captured: bytes) -> str:
        """The name of the task, or of a chain's last task."""

    def prepare(
        self,
        captured: bytes,
        headers: dict[str, str],
        report_to: dict[str, Any] | None = None,
        argument: bytes | None = None,
    ) -> PreparedTask:
        """Fix the task's id, and make it send its outcome to the address ``report_to``."""


class Listener(Protocol):
    def changing(self, change: Change, mail: Mail) -> None:
        """A timeout changed, in a transaction that an exception here will fail."""

    def committed(self, mail: Mail) -> None:
        """A transaction committed. The mail lists its ``changes``, ``failed`` and ``sent``."""

    def attempt_failed(self, row: StoredMessage, error: Exception) -> None:
        """A message was charged an attempt."""
