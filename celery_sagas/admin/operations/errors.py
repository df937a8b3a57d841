"""What an operator can get wrong. Each message is written to be shown as it is."""

from celery_sagas.api.errors import InvalidArgument, NotFound

# One class, so that a single handler answers for the refusals of the engine and of this package.
BadInput = InvalidArgument

__all__ = ["BadInput", "NotFound"]
