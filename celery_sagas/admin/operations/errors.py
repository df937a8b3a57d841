"""What an operator can get wrong. Each message is written to be shown as it is."""

from celery_sagas.api.errors import InvalidArgument, NotFound

# One class, so that a single handler answers for the refusals of the engine and of this package.
BadInput = InvalidArgument

__all__ = ["AlreadyMade", "BadInput", "NotFound"]


class AlreadyMade(Exception):
    """This very form was sent before, as by a double click, and its change was made then."""
