"""The session that a handler is given."""

from typing import Any, NoReturn

import sqlalchemy as sa
from sqlalchemy.orm import Session, SessionTransaction

from celery_sagas.api.errors import Unrecoverable

ADVICE = "Use flush() to write now, begin_nested() or atomic() for a part that may fail, or raise."


class HandlerSession(Session):
    """A session inside a message's transaction, which other messages may share."""

    def __init__(self, connection: sa.Connection) -> None:
        super().__init__(bind=connection, join_transaction_mode="rollback_only")

    def commit(self) -> NoReturn:
        _refuse()

    def rollback(self) -> NoReturn:
        _refuse()

    def begin(self, nested: bool = False) -> SessionTransaction:
        transaction = super().begin(nested)
        if nested:
            # SQLAlchemy would put the savepoint off until the session's next statement.
            self.connection()
        return transaction

    def connection(self, *args: Any, **kwargs: Any) -> sa.Connection:
        connection = super().connection(*args, **kwargs)
        vars(connection).update(commit=_refuse, rollback=_refuse)
        return connection

    def finish(self) -> None:
        """As a commit would, keep the work of savepoints that were left open."""
        while (left := self.get_nested_transaction()) and left.is_active:
            left.commit()


def _refuse() -> NoReturn:
    raise Unrecoverable(
        "A handler's session cannot be committed or rolled back: its transaction commits with "
        f"the message. {ADVICE}"
    )
