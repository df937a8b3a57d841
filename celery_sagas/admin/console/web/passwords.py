"""Keep the passwords in connection strings off pages and out of logs."""

import logging
import re
import traceback

from celery_sagas.admin.operations.passwords import MASK
from celery_sagas.admin.operations.passwords import masked as masked

_SECRET_HEADER = re.compile("passw|secret|authorization|cookie|api[-_]?key|token", re.IGNORECASE)


def masked_headers(headers: dict[str, str]) -> dict[str, str]:
    return {
        name: MASK if _SECRET_HEADER.search(name) else masked(str(value))
        for name, value in headers.items()
    }


def cause(error: BaseException) -> str:
    """One line. A database error's later ones repeat the statement and its values."""
    first_line = str(getattr(error, "orig", None) or error).strip().partition("\n")[0]
    return masked(first_line or type(error).__name__)


def log_failure(logger: logging.Logger, what: str, error: BaseException) -> None:
    logger.error("%s\n%s", masked(what), masked("".join(traceback.format_exception(error))))
