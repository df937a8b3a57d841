"""Those who wait in ``ask`` for a reply to a message that a workflow has taken."""

from dataclasses import replace
from datetime import timedelta

from celery_sagas.api.errors import Rejected
from celery_sagas.api.message import Message
from celery_sagas.engine import asks, recovery
from celery_sagas.engine.draft import Draft
from celery_sagas.engine.meta import Ask
from celery_sagas.engine.rows import Address

# Beyond this many, those who have stopped waiting are forgotten.
_FEW = 100


class Askers:
    def __init__(self, draft: Draft, address: Address) -> None:
        self._draft, self._address = draft, address

    def add(self, ask: Ask | None, *, joined: bool = False) -> None:
        """Note who waits for a reply. An asker that wants no reply is answered now."""
        if ask is None or asks.follow(self._draft, ask, self._address):
            return
        if ask["reply"] is None:
            asks.conclude(self._draft, ask, "was received")
            return
        now, waiting = self._draft.now, self._others(ask)
        if len(waiting) >= _FEW:
            waiting = [each for each in waiting if each.get("until", 0) > now.timestamp()]
        until = now + timedelta(seconds=ask.get("seconds", 0))
        self._save([*waiting, {**ask, "until": until.timestamp(), "joined": joined}])

    def reply(self, ask: Ask | None, message: Message, *, is_to_start: bool) -> bool:
        """Returns whether the message was that asker's answer, and so is not to be sent."""
        token = ask and ask["token"]
        answered = [
            each["token"]
            for each in self._all
            if each["token"] == token or (is_to_start and each.get("joined"))
            if asks.reply(self._draft, each, message, self._address)
        ]
        if answered:
            self._save([each for each in self._all if each["token"] not in answered])
        return token in answered

    def reject(self, ask: Ask | None, error: Rejected, *, is_to_start: bool) -> None:
        joined = [each for each in self._all if is_to_start and each.get("joined")]
        # A handle goes on following a run that has refused its own start, and yet carries on.
        own = None if is_to_start and ask and "starts" in ask else ask
        refused = {each["token"]: each for each in (own, *joined) if each}
        for each in refused.values():
            asks.reject(self._draft, each, type(error), recovery.reason_for(error), self._address)
        if refused:
            self._save([each for each in self._all if each["token"] not in refused])

    def join(self, ask: Ask, answers: list[Message | Rejected]) -> None:
        """Add the asker of a duplicate start, and give it what the first start has been told."""
        self.add(ask, joined=True)
        for answer in () if "starts" in ask else answers:
            if isinstance(answer, Rejected):
                self.reject(ask, answer, is_to_start=False)
            if isinstance(answer, Rejected) or self.reply(ask, answer, is_to_start=False):
                return

    @property
    def _all(self) -> list[Ask]:
        return list(self._draft.sagas[self._address].meta.asks)

    def _others(self, ask: Ask) -> list[Ask]:
        return [each for each in self._all if each["token"] != ask["token"]]

    def _save(self, waiting: list[Ask]) -> None:
        meta = self._draft.sagas[self._address].meta
        self._draft.set_meta(self._address, replace(meta, asks=tuple(waiting)))
