"""``sagas.ask``: sending a message, and waiting for what its handler replies."""

import time
from collections.abc import Collection
from concurrent import futures
from contextlib import AbstractContextManager, suppress
from dataclasses import replace
from functools import partial
from typing import Any

from celery_sagas.api import codec, times
from celery_sagas.api.errors import AskFailed, AskTimeout, InvalidArgument, Rejected, subclasses
from celery_sagas.api.ids import new_id
from celery_sagas.api.message import Message
from celery_sagas.api.scopes import Headers
from celery_sagas.engine.draft import Draft
from celery_sagas.engine.effects import Effect, Post
from celery_sagas.engine.meta import Ask
from celery_sagas.engine.rows import AnswerRow
from celery_sagas.engine.sender import Sender
from celery_sagas.engine.writes import in_lane
from celery_sagas.operations.polling import poller_for
from celery_sagas.runtime import Runtime
from celery_sagas.store.store import Store

_OPEN = ("waiting", "begun")
_LONGEST_PAUSE = 0.05


class Question:
    """One call of ``ask``, checked when it is made. Its methods block, apart from ``awaited``."""

    def __init__(
        self,
        runtime: Runtime,
        message: Message,
        reply: type[Message] | None,
        timeout: times.Delay,
        message_id: str | None,
        headers: Headers,
    ) -> None:
        if runtime.attempt():
            raise InvalidArgument(
                "A handler cannot ask: its messages are stored only when it has returned. Use "
                "ctx.send and take the reply in another handler, or ctx.call."
            )
        if not (reply is None or (isinstance(reply, type) and issubclass(reply, Message))):
            raise InvalidArgument(f"ask takes the class of the reply, not {reply!r:.100}.")
        self.seconds = times.duration(timeout, "timeout").total_seconds()
        if self.seconds <= 0:
            raise InvalidArgument("timeout= must be more than zero. To not wait, use send.")
        self._runtime, self._reply, self._began = runtime, reply, time.monotonic()
        self._effects: list[Effect] = []
        self.id = Sender(runtime, self._effects.append).send(
            message, None, None, headers, message_id
        )
        if not isinstance(post := self._effects[0], Post):
            raise InvalidArgument(
                f"{type(message).__name__} is routed to another endpoint, and ask reaches only "
                "this one. Ask through that endpoint's own Sagas object."
            )
        self._post, self._token = post, new_id()
        name = reply.__stored_names__[0] if reply else None
        ask: Ask = {"id": self.id, "token": self._token, "reply": name, "seconds": self.seconds}
        post.row.meta = replace(post.row.meta, ask=ask)

    @property
    def remaining(self) -> float:
        return max(self._began + self.seconds - time.monotonic(), 0)

    def send(self) -> AnswerRow | None:
        """Returns the answer if it is there already: for a repeat, or with no worker involved."""
        runtime, row = self._runtime, self._post.row
        if runtime.database.has_caller(None):
            raise InvalidArgument(
                "ask is inside atomic(), so no worker could see its message until it had stopped "
                "waiting. Ask after the block; under ATOMIC_REQUESTS, mark the view with "
                "@transaction.non_atomic_requests."
            )
        if self._post.once:
            runtime.announce(runtime.transact(partial(runtime.drafting, self._send_once))[1])
        else:
            with runtime.at_once() as store:
                store.answers.open(self.id, self._token)
                store.messages.add_now(row, in_lane(row))
            runtime.listener.committed(self._effects)
            runtime.publisher.wake()
        if runtime.pass_time:
            runtime.pass_time(self.seconds, lambda: self._look() is not None)
            return self._look() or self.give_up()
        return self._look() if self._post.once or not runtime.database.suits_threads else None

    def wait(self) -> Any:
        answer = self.send()
        if answer is None:
            with self.awaited() as future, suppress(futures.TimeoutError):
                answer = future.result(self.remaining)
        return self.read(answer or self.give_up())

    def awaited(self) -> AbstractContextManager["futures.Future[AnswerRow]"]:
        poller = poller_for(self._runtime, _answers, _LONGEST_PAUSE)
        return poller.watching(self.id, lambda row: row.status not in _OPEN, rung_as=self.id)

    def give_up(self) -> AnswerRow:
        """Withdraw the message if that is still possible. The answer may have come meanwhile."""

        def withdraw(store: Store) -> list[AnswerRow]:
            store.answers.withdraw(self.id)
            return store.answers.get([self.id])

        try:
            found = self._runtime.transact(withdraw)
        except Exception as error:
            raise self._timeout(withdrawn=False) from error
        if found and found[0].status not in (*_OPEN, "withdrawn"):
            return found[0]
        # A withdrawn row goes when its message is dropped.
        raise self._timeout(withdrawn=not found or found[0].status == "withdrawn")

    def read(self, answer: AnswerRow) -> Any:
        body, name = answer.body or b"", self._post.row.type
        if answer.status == "withdrawn":
            raise self._timeout(withdrawn=True)
        if answer.status == "rejected":
            named = (cls for cls in subclasses(Rejected) if cls.__qualname__ == answer.type)
            raise Rejected.restored(next(named, Rejected), body.decode())
        if answer.status == "failed":
            raise AskFailed(f"{name} {self.id} {body.decode()}")
        if self._reply is None:
            return None
        classes = [cls for cls in subclasses(self._reply) if answer.type in cls.__stored_names__]
        try:
            return codec.load(classes[-1] if classes else self._reply, body or b"null")
        except InvalidArgument as error:
            raise AskFailed(f"The reply to {name} {self.id} cannot be read. {error}") from None

    def _send_once(self, draft: Draft, store: Store) -> None:
        if store.messages.unseen({self.id: draft.now}):
            store.answers.replace(AnswerRow(self.id, self._token, "waiting", draft.now))
            draft.extend([Post(self._post.row), *self._effects[1:]])
        elif not store.answers.get([self.id]):
            raise AskFailed(f"A message was sent before as {self.id!r}, and not by ask.")

    def _look(self) -> AnswerRow | None:
        with self._runtime.connect() as store:
            return next((e for e in store.answers.get([self.id]) if e.status not in _OPEN), None)

    def _timeout(self, *, withdrawn: bool) -> AskTimeout:
        fate = "It is withdrawn, and will not be handled" if withdrawn else "It may yet be handled"
        text = f"{self._post.row.type} {self.id} had no answer within {self.seconds:g} s. {fate}."
        return AskTimeout(text, withdrawn, self.id)


def _answers(store: Store, ids: Collection[str]) -> dict[str, AnswerRow]:
    return {row.message_id: row for row in store.answers.get(ids)}
