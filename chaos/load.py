"""The web process: sends a seeded, steady mix of messages until it is told to stop."""

from __future__ import annotations

import contextlib
import heapq
import itertools
import random
import time
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime, timedelta, timezone

import sqlalchemy as sa
from sqlalchemy.orm import Session

from celery_sagas import Message
from celery_sagas.store.tables import tasks
from chaos import mischief
from chaos.app import Audit, Deposit, Extended, Forgery, Issued, Item, Paid, Transfer
from chaos.customers import Customers, expectations
from chaos.ledger import Entry, until_done
from chaos.quotas import Operator
from chaos.rig import Rig
from chaos.shop import Dispatched

ACCOUNTS = 5000
HOT_ACCOUNTS = 2
FORGERY_EVERY = 1000
WITNESSES = 4  # On each side of a bad neighbour.
# Tasks pile up even while deposits are handled on time, and a trap waits behind all of them.
MOST_WAITING_TASKS = 1000
_WAITING_TASKS = sa.select(sa.func.count()).where(tasks.c.state.in_(("waiting", "queued")))


@dataclass(frozen=True)
class Mix:
    seed: int = 1
    deposits: int = 34_000  # Each is a message and a timeout.
    group_size: int = 100  # The bank's messages in one transaction. The shop adds its own.
    rate: float = 400  # The bank's messages a second, while the workers keep up.
    longest_term: float = 8  # Seconds until a timeout: some within the ETA horizon, some beyond.
    hot_share: float = 0.01  # Of deposits, for the hot accounts, at whose locks workers meet.
    mischief_every: int = 0  # One group in this many has a bad neighbour.
    # In deposits. A slow machine would otherwise handle most of them only after the last fault.
    longest_backlog: int = 2000


def run(rig: Rig, mix: Mix) -> None:
    """Send at least the mix's deposits, and go on until the trap "stop-load" is set."""
    load = Load(rig, mix)
    while load.deposits < mix.deposits or not rig.traps.is_set("stop-load"):
        started = time.monotonic()
        if load.workers_keep_up():
            load.send_group()
        load.operator.take_turn()
        time.sleep(max(0, started + mix.group_size / mix.rate - time.monotonic()))
    load.operator.resume()


class Load:
    def __init__(self, rig: Rig, mix: Mix) -> None:
        self.deposits = self._handled = self._groups = 0
        self._sagas, self._ledger = rig.build(), rig.ledger
        self.operator = Operator(self._sagas, self._ledger)
        self._mix, self._dice = mix, random.Random(mix.seed)
        self._customers = Customers(self._dice, self._term)
        self._numbers, self._made = itertools.count(), itertools.count()
        self._later: list[tuple[float, str, Item]] = []

    def workers_keep_up(self) -> bool:
        longest = self._mix.longest_backlog
        with contextlib.suppress(sa.exc.DBAPIError):
            if self._ledger.rows(_WAITING_TASKS)[0][0] > MOST_WAITING_TASKS:
                return False
            if self.deposits - self._handled > longest:
                self._handled = self._ledger.deposits_handled()
        return self.deposits - self._handled <= longest

    def send_group(self) -> None:
        group, size = f"group-{next(self._numbers)}", self._mix.group_size
        messages = [*self._follow_ups(), *(self._new_message() for _ in range(size))]
        messages = self._customers.around(self._groups, messages) + self._bad_neighbourhood()
        try:
            self._send_in_transaction(group, messages)
        except sa.exc.DBAPIError:
            # Even if the commit went through unheard, the ledger went with it and is right.
            return
        until_done(lambda: self._ledger.commit(Entry("stored", group)))
        self._groups += 1
        self.deposits += sum(isinstance(message, Deposit) for message in messages)
        for message in messages:
            self._plan_follow_ups(message)
        self._send_alone(self._deposit())

    def _send_in_transaction(self, group: str, messages: list[Message]) -> None:
        with Session(self._ledger.engine) as session:
            if self._dice.random() < 0.1:
                self._sagas.send(self._deposit(), session=session)
                session.rollback()
            self._sagas.send_many(messages, session=session)
            self._ledger.write(
                session,
                *(_accepted(each, group) for each in messages if isinstance(each, Item)),
                *(entry for each in messages for entry in expectations(each)),
            )
            session.commit()

    def _send_alone(self, message: Item) -> None:
        """Outside a transaction, under an id, and again later as a webhook's sender would."""
        self._repeat(message)
        until_done(lambda: self._ledger.commit(Entry("sent", message.item)))
        self._plan(message)

    def _repeat(self, message: Item) -> None:
        until_done(lambda: self._sagas.send(message, message_id=message.item))

    def _new_message(self) -> Item:
        if next(self._made) % FORGERY_EVERY == self._mix.group_size:
            return Forgery(item=f"forgery-{next(self._numbers)}", saga=self._account())
        if self._dice.random() < 0.04:
            number = f"invoice-{next(self._numbers)}"
            return Issued(item=number, saga=number, due=_from_now(self._term()))
        return self._deposit()

    def _bad_neighbourhood(self) -> list[Message]:
        """Each kind of mischief in turn, between transfers of which two are to its own account."""
        if not self._mix.mischief_every or self._groups % self._mix.mischief_every:
            return []
        does = mischief.ALL[self._groups // self._mix.mischief_every % len(mischief.ALL)]
        account = self._account()
        kind = Audit if does in mischief.HANGS else Transfer
        guilty = kind(item=f"{does}-{next(self._numbers)}", saga=account, does=does)
        return [*self._witnesses(account), guilty, *self._witnesses(account)]

    def _witnesses(self, account: str) -> Iterator[Transfer]:
        for saga in (account, *(self._account() for _ in range(WITNESSES - 1))):
            yield Transfer(item=f"transfer-{next(self._numbers)}", saga=saga)

    def _deposit(self) -> Deposit:
        item = f"deposit-{next(self._numbers)}"
        return Deposit(item=item, saga=self._account(), term=self._term())

    def _account(self) -> str:
        is_hot = self._dice.random() < self._mix.hot_share
        return f"account-{self._dice.randrange(HOT_ACCOUNTS if is_hot else ACCOUNTS)}"

    def _term(self) -> float:
        return self._dice.uniform(0, self._mix.longest_term)

    def _plan_follow_ups(self, message: Message) -> None:
        if isinstance(message, Dispatched):
            self._plan(self._customers.scan(message.saga, "later"))
        if not isinstance(message, Issued):
            return
        number = message.saga
        if self._dice.random() < 0.7:
            in_full = self._dice.random() < 0.5
            self._plan(Paid(item=f"{number}-paid", saga=number, in_full=in_full))
        if self._dice.random() < 0.3:
            due = message.due + timedelta(seconds=self._term() / 2)
            self._plan(Extended(item=f"{number}-extended", saga=number, due=due))

    def _plan(self, message: Item) -> None:
        heapq.heappush(self._later, (time.monotonic() + self._term(), message.item, message))

    def _follow_ups(self) -> Iterator[Message]:
        while self._later and self._later[0][0] < time.monotonic():
            _, _, message = heapq.heappop(self._later)
            if isinstance(message, Deposit):
                self._repeat(message)
            else:
                yield message


def _accepted(message: Item, group: str) -> Entry:
    if isinstance(message, Forgery):
        return Entry("doomed", message.item, message.saga, note="ValueError: forged")
    if isinstance(message, Transfer | Audit) and message.does in mischief.CAUSES:
        return Entry("doomed", message.item, message.saga, note=mischief.CAUSES[message.does])
    return Entry("sent", message.item, message.saga, note=group)


def _from_now(seconds: float) -> datetime:
    return datetime.now(timezone.utc) + timedelta(seconds=seconds)
