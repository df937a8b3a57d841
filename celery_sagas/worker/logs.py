"""Adjusting a worker's log: handlers' records name their saga, and wake-ups are left out."""

import logging
from functools import cache
from typing import Any

from celery_sagas.broker.waker import WAKE_TASK
from celery_sagas.engine.decide import current_attempt

_FIELDS = ("saga", "key", "message_id")


class _Overridable(dict[str, Any]):
    """Logging raises if ``extra=`` names an attribute that is "in" a record: ours may be."""

    def __contains__(self, name: object) -> bool:
        return name not in _FIELDS and super().__contains__(name)


def _tag(record: logging.LogRecord) -> logging.LogRecord:
    if attempt := current_attempt.get():
        saga = attempt.running or attempt.row
        ours = zip(_FIELDS, (saga.saga_type, saga.key, attempt.message_id), strict=True)
        record.__dict__ = _Overridable(dict(ours) | vars(record))
    return record


@cache
def tag_records() -> None:
    """Give each log record that is made inside a handler its saga, key and message id.

    Where the record factory is a class it stays one, since some libraries subclass it.
    """
    make: Any = logging.getLogRecordFactory()
    if not isinstance(make, type):
        logging.setLogRecordFactory(lambda *args, **kwargs: _tag(make(*args, **kwargs)))
        return

    class LogRecord(make):  # type: ignore[misc]
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            super().__init__(*args, **kwargs)
            _tag(self)

        def __reduce__(self) -> tuple[Any, ...]:
            # A QueueHandler pickles records, and pickle cannot find a local class by its name.
            return logging.makeLogRecord, (dict(vars(self)),)

    logging.setLogRecordFactory(LogRecord)


def quieten_wake_ups() -> None:
    """Leave Celery's two INFO lines for each wake-up out of the log, unless it is at DEBUG."""
    for name in ("celery.worker.strategy", "celery.app.trace"):
        logging.getLogger(name).addFilter(_is_worth_logging)


def _is_worth_logging(record: logging.LogRecord) -> bool:
    routine = (
        record.levelno == logging.INFO and getattr(record, "data", {}).get("name") == WAKE_TASK
    )
    return not routine or logging.getLogger(record.name).isEnabledFor(logging.DEBUG)
