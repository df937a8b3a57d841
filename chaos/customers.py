"""What the sender gives the shop, and what it tells the ledger to expect of that."""

from __future__ import annotations

import itertools
import random
from collections.abc import Callable, Iterator
from typing import get_args

from celery_sagas import Message
from chaos.documents import KEYS, Edited
from chaos.errands import Assigned, Kind, Use
from chaos.ledger import Entry
from chaos.quotas import Requested
from chaos.shop import SQUARES, Approved, Checkout, Dispatched, Line, Placed, Scanned

# Purchases come in rushes that exceed the limit, with one group in this many.
RUSH_EVERY = 4
ORDERS, CHECKOUTS = 4, 2
TENANTS = "abcd"
STATEMENTS, LINES = 3, 4
ERRANDS = 3
REQUESTS = 2
# A task that is to be cancelled has enough retries to be still at work by then.
RETRIES = {"enqueued": 2, "called": 2, "cancelled": 20, "aborted": 20}


class Customers:
    def __init__(self, dice: random.Random, term: Callable[[], float]) -> None:
        self._dice, self._term = dice, term
        self._numbers = itertools.count()
        self._errands = itertools.cycle(itertools.product(get_args(Kind), get_args(Use)))

    def around(self, group: int, others: list[Message]) -> list[Message]:
        """Mix a group's worth of messages in, so that related ones go to different workers."""
        ours = [*self._lines(), *self._shipment(), *self._shipment()]
        ours += [self._errand() for _ in range(ERRANDS)]
        ours += [Edited(item=self._name("edit"), saga=key) for key in KEYS * 2]
        ours += [self._request() for _ in range(REQUESTS)]
        if group % RUSH_EVERY == 0:
            ours += self._rush()
        mixed = list(others)
        for message in ours:
            mixed.insert(self._dice.randint(0, len(mixed)), message)
        return mixed

    def _lines(self) -> Iterator[Line]:
        for _ in range(LINES):
            saga = f"statement-{self._dice.randrange(STATEMENTS)}"
            yield Line(item=self._name("line"), saga=saga, stumbles=self._dice.random() < 0.25)

    def _shipment(self) -> Iterator[Message]:
        """Its scans may be handled before it, and must then be held."""
        saga, term = self._name("shipment"), self._dice.choice([0, self._term()])
        yield Dispatched(item=saga, saga=saga, tracking=f"track-{saga}", term=term)
        yield from (self.scan(saga, which) for which in ("first", "second"))

    def scan(self, saga: str, which: str) -> Scanned:
        item, stumbles = f"scan-{which}-{saga}", self._dice.random() < 0.5
        return Scanned(item=item, saga=saga, tracking=f"track-{saga}", stumbles=stumbles)

    def _errand(self) -> Assigned:
        kind, use = next(self._errands)
        name, patience = self._name(f"{kind}-{use}"), self._dice.random()
        return Assigned(
            item=name,
            saga=name,
            kind=kind,
            use=use,
            retries=RETRIES[use],
            patience=patience,
            inline=self._dice.random() < 0.5,
        )

    def _request(self) -> Requested:
        name, tenant = self._name("request"), self._dice.choice(TENANTS[:2])
        return Requested(item=name, saga=name, tenant=tenant)

    def _rush(self) -> Iterator[Message]:
        for place in range(ORDERS):
            regret = self._term() if place % 2 else None
            yield Placed(**self._purchase("order", is_declined=place == 0), regret=regret)
        for place in range(CHECKOUTS):
            number = self._dice.randrange(90)
            yield (start := Checkout(**self._purchase("checkout", place == 0), number=number))
            yield Approved(saga=start.saga, by=f"clerk-{number}")

    def _purchase(self, kind: str, is_declined: bool) -> dict[str, object]:
        tenant = self._dice.choice(TENANTS)
        return {"saga": self._name(kind), "tenant": tenant, "is_declined": is_declined}

    def _name(self, kind: str) -> str:
        return f"{kind}-{next(self._numbers)}"


def expectations(message: Message) -> Iterator[Entry]:
    if isinstance(message, Placed | Checkout):
        yield Entry("begun", message.saga, note=_result(message))
    elif isinstance(message, Line):
        yield Entry("lined-up", message.item, message.saga)
    elif isinstance(message, Scanned):
        yield Entry("looks-up", message.item, message.saga)


def _result(start: Placed | Checkout) -> str:
    if start.is_declined:
        return "aborted"
    if isinstance(start, Placed):
        return f"paid label-{start.saga}"
    squares = [(start.number + more) ** 2 for more in range(SQUARES + 1)]
    return f"{{ticket}} label-{start.saga} {squares} clerk-{start.number}"
