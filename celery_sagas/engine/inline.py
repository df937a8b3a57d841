"""Telling the operator that an inline call is not run inline."""

import logging
from functools import cache


@cache
def note_not_inline(task: str, reason: str) -> None:
    """Log it once in each process."""
    logging.getLogger("celery_sagas").warning(
        "%s is called with inline=True, but goes through the broker because %s.", task, reason
    )
