"""Called tasks that Celery drops without running their error callbacks."""

from contextlib import suppress
from typing import Any

from celery import signals

from celery_sagas.broker import callbacks


class DroppedTasks:
    """It needs no database. Held by the worker's set-up, as signals keep weak references."""

    def __init__(self, app: Any) -> None:
        self._app = app
        signals.task_revoked.connect(self._revoked)
        signals.task_unknown.connect(self._unknown)

    def _revoked(
        self, sender: Any, request: Any, terminated: bool, expired: bool, **_: Any
    ) -> None:
        if sender.app is not self._app or not (address := callbacks.address_in(request.errbacks)):
            return
        if terminated:
            text = "The task was revoked, and terminated while it ran."
        else:
            text = f"The task {'expired' if expired else 'was revoked'} before it started."
        callbacks.send_failure(self._app, address, request.id, text, unstarted=not terminated)

    def _unknown(self, sender: Any, message: Any, name: str, id: str, **_: Any) -> None:
        address = None
        with suppress(Exception):
            body = message.decode()
            address = callbacks.address_in(
                (body if isinstance(body, dict) else body[2])["errbacks"]
            )
        if address and sender.app is self._app:
            text = f"The task {name} is not registered in the worker {sender.hostname}."
            callbacks.send_failure(self._app, address, id, text, unstarted=True)
