"""Sending what an operator typed or loaded."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from celery_sagas.admin.operations.census import Census
from celery_sagas.admin.operations.loading import Load
from celery_sagas.api import codec
from celery_sagas.api.errors import InvalidArgument, Unrecoverable
from celery_sagas.api.message import Message
from celery_sagas.api.stored import stored_name
from celery_sagas.operations.bulk import Progress

if TYPE_CHECKING:
    from celery_sagas.endpoint import Sagas

_BATCH = 1000


class OperatorSender:
    def __init__(self, sagas: Sagas, *, to: str | None, headers: Mapping[str, str]) -> None:
        self._sagas = sagas
        self._to = to
        self._headers = dict(headers)

    def check(self, message: Message) -> None:
        """Refuse now what would otherwise stop a load halfway, or end in the failed list."""
        codec.capture(message, self._sagas.settings.max_bytes)
        for saga, handler in self._sagas._parts.registry.receivers(type(message)).sagas:
            try:
                saga.correlate(handler, message, self._headers)
            except Unrecoverable as error:
                raise InvalidArgument(str(error)) from None

    def check_destination(self, cls: type[Message]) -> None:
        settings = self._sagas.settings
        routed = any(name in settings.routes for name in cls.__stored_names__)
        here = self._to == settings.endpoint or (self._to is None and not routed)
        if here and not self._sagas._parts.registry.receivers(cls):
            raise InvalidArgument(
                f"Nothing in {settings.endpoint} handles {stored_name(cls)}. "
                "Name the endpoint that does with --to."
            )

    def send(self, message: Message, **options: Any) -> str:
        return self._sagas.send(message, to=self._to, headers=self._headers, **options)

    def send_all(self, load: Load[Message]) -> Iterator[Progress]:
        """Yields the totals so far, counting as skipped the rows that an earlier load stored."""
        # The same row for another tenant is another message.
        scope = codec.plain_json(sorted(self._headers.items()))
        suffix = f"-{hashlib.sha256(scope).hexdigest()[:16]}" if self._headers else ""
        done = Progress()
        for start in range(0, len(load.ids), _BATCH):
            ids = [each + suffix for each in load.ids[start : start + _BATCH]]
            with self._sagas._parts.runtime.connect() as store:
                seen = Census(store.sql).count_seen(ids)
            messages = load.messages[start : start + _BATCH]
            self._sagas.send_many(messages, message_ids=ids, to=self._to, headers=self._headers)
            done = Progress(done.changed + len(ids) - seen, done.skipped + seen)
            yield done
