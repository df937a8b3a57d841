"""A saga's context: the headers that its starter's Celery hooks give to a task, such as a tenant.

It travels in a message's headers, under a prefix, and the saga keeps that of its first message.
"""

from collections.abc import Mapping

# A context that is empty is a header of just this name.
PREFIX = "celery_sagas.context."


def context_in(headers: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in headers.items() if name.startswith(PREFIX)}


def with_context(headers: Mapping[str, str], context: Mapping[str, str]) -> dict[str, str]:
    """Return the headers with this context in place of any that they hold."""
    others = {name: value for name, value in headers.items() if not name.startswith(PREFIX)}
    return others | dict(context)
