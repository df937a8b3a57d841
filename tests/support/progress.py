"""Telling a slow machine from a stuck engine."""

import sqlalchemy as sa

# A message that is only retried or put off changes neither, so a loop still runs out of time.
_WORK_DONE = sa.text(
    "SELECT (SELECT count(*) FROM celery_sagas_messages),"
    " (SELECT max(seq) FROM celery_sagas_events)"
)


def progress_in(engine):
    """A value that changes as messages are finished, or None while the tables cannot be read."""
    try:
        with engine.connect() as connection:
            return tuple(connection.execute(_WORK_DONE).one())
    except sa.exc.DBAPIError:
        return None
