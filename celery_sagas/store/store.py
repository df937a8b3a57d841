"""One endpoint's rows, seen through one connection."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Generic, TypeVar

from celery_sagas.engine.draft import Snapshots
from celery_sagas.engine.ports import Reader
from celery_sagas.engine.route import Routed
from celery_sagas.engine.writes import Writes
from celery_sagas.store.dialects.base import Part, Sql
from celery_sagas.store.failed import Failed
from celery_sagas.store.messages import Messages
from celery_sagas.store.order import Order
from celery_sagas.store.receipts import Answers
from celery_sagas.store.registers import Registers
from celery_sagas.store.sagas import SagaRows
from celery_sagas.store.workers import Workers

_P = TypeVar("_P", bound=Part)


class LazyPart(Generic[_P]):
    """A part of the store, made when it is first used. Most stores use only one."""

    def __init__(self, kind: type[_P]) -> None:
        self._kind = kind

    def __set_name__(self, _: type, name: str) -> None:
        self._name = name

    def __get__(self, store: "Store", _: type) -> _P:
        setattr(store, self._name, part := self._kind(store.sql))
        return part


class Store(Reader):
    """The engine's own rows. Each noun has its statements in its own package, made from ``sql``.

    ``celery_sagas.full_store`` joins them all, for the steps that need every table.
    """

    messages = LazyPart(Messages)
    failed = LazyPart(Failed)
    order = LazyPart(Order)
    sagas = LazyPart(SagaRows)
    answers = LazyPart(Answers)
    workers = LazyPart(Workers)
    registers = LazyPart(Registers)

    def __init__(self, sql: Sql) -> None:
        self.sql = sql
        # The server's number for this connection, once ``load`` has asked.
        self.session_id = 0

    @abstractmethod
    def load(self, token: str, seqs: list[int], batch: Sequence[Routed], wait: float) -> Snapshots:
        """Step two: lock the rows that are still ours and their sagas, and read what they name.

        Later statements give up on a lock after ``wait`` seconds.
        """

    @abstractmethod
    def write(self, writes: Writes) -> None:
        """Step four: write a draft's rows. The caller commits."""
