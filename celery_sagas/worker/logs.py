"""Giving each log record that is made inside a handler its saga, key and message id."""

import logging
from functools import cache
from typing import Any

from celery_sagas.core.decide import current_attempt

_FIELDS = ("saga", "key", "message_id")


class _Overridable(dict[str, Any]):
    """Logging raises if ``extra=`` names an attribute that is "in" a record: ours may be."""

    def __contains__(self, name: object) -> bool:
        return name not in _FIELDS and super().__contains__(name)


@cache
def tag_records() -> None:
    make = logging.getLogRecordFactory()

    def make_tagged(*args: Any, **kwargs: Any) -> logging.LogRecord:
        record = make(*args, **kwargs)
        if attempt := current_attempt.get():
            saga = attempt.running or attempt.row
            ours = zip(_FIELDS, (saga.saga_type, saga.key, attempt.message_id), strict=True)
            record.__dict__ = _Overridable(dict(ours) | vars(record))
        return record

    logging.setLogRecordFactory(make_tagged)
