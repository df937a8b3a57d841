"""Keep the passwords in connection strings off pages and out of logs."""

import logging
import traceback

from celery_sagas.operations.passwords import masked


def cause(error: BaseException) -> str:
    """One line. A database error's later ones repeat the statement and its values."""
    first_line = str(getattr(error, "orig", None) or error).strip().partition("\n")[0]
    return masked(first_line or type(error).__name__)


def log_failure(logger: logging.Logger, what: str, error: BaseException) -> None:
    logger.error("%s\n%s", masked(what), masked("".join(traceback.format_exception(error))))
