"""What ``sagas.timeouts`` and its siblings share, and what an operator's view of them adds."""

from collections.abc import Callable
from typing import Any, TypeVar

from celery_sagas.engine.draft import Draft
from celery_sagas.engine.rows import Cause
from celery_sagas.operations import callers, names
from celery_sagas.operations.names import Names
from celery_sagas.runtime import Runtime
from celery_sagas.store.store import Store

_T = TypeVar("_T")

# The transaction in which a batch of a bulk change is made.
Writing = tuple[Draft, Store]


class AlreadyMade(Exception):
    """This very form was sent before, as by a double click, and its change was made then."""


class Listing:
    """Lists and changes one kind of thing for a program, which gives names exactly."""

    _actor: str | None = None
    _submission: str | None = None

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._names = Names(runtime.registry, exact=True)

    def _cause(self, actor: str | None, reason: str | None) -> Cause:
        return names.operator(actor or self._actor, reason)

    def _transact(self, session: Any, work: Callable[[Draft, Store], _T]) -> _T:
        """Do the work in a transaction that also records which form, if any, asked for it."""

        def once(draft: Draft, store: Store) -> _T:
            submission = self._submission
            if submission and not store.messages.unseen({receipt_of(submission): draft.now}):
                raise AlreadyMade
            return work(draft, store)

        return callers.in_draft(self._runtime, session, once)


class ForOperator(Listing):
    """The same for a person: names are read as typed, and changes are signed with ``actor``.

    ``submission`` is the id of a form. A change that repeats it raises ``AlreadyMade``.
    """

    def __init__(self, runtime: Runtime, actor: str | None, submission: str | None = None) -> None:
        self._runtime, self._actor, self._submission = runtime, actor, submission
        self._names = Names(runtime.registry)


def receipt_of(submission: str) -> str:
    return f"console-{submission}"
