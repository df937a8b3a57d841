"""The test kit's ``Harness`` on a Django test's own transaction."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any
from unittest import TestCase, mock

import sqlalchemy as sa
from django import db
from django.db import transaction

from celery_sagas.contrib.django import sagas
from celery_sagas.contrib.django.database import DjangoDatabase
from celery_sagas.testing import Harness

__all__ = ["SagaTestMixin", "django_harness"]


@contextmanager
def django_harness(*extra: Any, **options: Any) -> Iterator[Harness]:
    """A ``Harness`` for the project's sagas, on the test database. It takes the same options."""
    alias = sagas.settings.database_alias
    with ExitStack() as stack:
        database = DjangoDatabase(alias)
        if db.connections[alias].in_atomic_block:
            database = _InsideTest(alias)
            stack.enter_context(database.watching_blocks())
        yield stack.enter_context(Harness(sagas, *extra, database=database, **options))


class SagaTestMixin(TestCase):
    """Gives each test ``self.harness``: ``class OrderTests(SagaTestMixin, TestCase)``."""

    harness: Harness
    harness_options: dict[str, Any] = {}

    def _callSetUp(self) -> None:
        # Rather than setUp, which tests often override without calling super().
        stack = ExitStack()
        self.addCleanup(stack.close)
        self.harness = stack.enter_context(django_harness(**self.harness_options))
        super()._callSetUp()  # type: ignore[misc]


@dataclass
class _Announcement:
    """Our own on_commit hook, told apart from the app's."""

    callback: Callable[[], None]

    def __call__(self) -> None:
        self.callback()


class _InsideTest(DjangoDatabase):
    """The test's transaction never commits, so leaving the outermost block in it counts as that."""

    def __init__(self, alias: str) -> None:
        super().__init__(alias)
        self._depth = len(self.django.atomic_blocks)

    @contextmanager
    def begin(self) -> Iterator[sa.Connection]:
        first = len(self.django.run_on_commit)
        with super().begin() as connection:
            yield connection
        hooks = self.django.run_on_commit[first:]
        del self.django.run_on_commit[first:]
        for _, hook, _ in hooks:
            hook()

    def after_commit(self, session: object, callback: Callable[[], None]) -> None:
        super().after_commit(session, _Announcement(callback))

    @contextmanager
    def watching_blocks(self) -> Iterator[None]:
        leave = transaction.Atomic.__exit__

        def leave_and_announce(block: Any, *error: Any) -> None:
            leave(block, *error)
            if not self._in_transaction() and not self.django.needs_rollback:
                self._announce()

        with mock.patch.object(transaction.Atomic, "__exit__", leave_and_announce):
            yield

    def _in_transaction(self) -> bool:
        return len(self.django.atomic_blocks) > self._depth

    def _announce(self) -> None:
        entries = self.django.run_on_commit
        ours = [hook for _, hook, _ in entries if isinstance(hook, _Announcement)]
        entries[:] = [entry for entry in entries if not isinstance(entry[1], _Announcement)]
        for hook in ours:
            hook()
