"""Finding the endpoint on which a workflow's ``delay`` starts it."""

from __future__ import annotations

from typing import Any, Protocol
from weakref import WeakKeyDictionary

from celery_sagas.api.errors import ConfigurationError
from celery_sagas.api.handle import Host
from celery_sagas.api.saga import Saga


class Candidate(Host, Protocol):
    def claim_on(self, saga: type[Saga]) -> int:
        """Return 0 unless it has the saga, and otherwise the more, the likelier it is meant."""

    def claim_as_it_stands(self, saga: type[Saga]) -> int:
        """The same, with nothing imported or attached. The current app's endpoint has a claim."""

    def app_with_task(self, workflow: Any) -> Any:
        """Give its Celery app the workflow's task, and return that app. None if it has no app."""


# Oldest first.
candidates: WeakKeyDictionary[Candidate, None] = WeakKeyDictionary()


def host_of(saga: type[Saga]) -> Candidate:
    """Return the endpoint that has registered the saga. Of equal claims, the newest wins."""
    claims, problem = {}, None
    for each in list(candidates)[::-1]:
        try:
            claims[each] = each.claim_on(saga)
        except ConfigurationError as error:  # It may be another app's trouble.
            problem = problem or error
    if any(claims.values()):
        return max(claims, key=claims.__getitem__)
    name = saga.__name__
    raise ConfigurationError(
        f"The workflow {name} is not registered in this process. Declare it with @sagas.workflow, "
        f'call sagas.register({name}), or name "{saga.__module__}" in sagas_modules.'
    ) from problem


def app_of(workflow: Any) -> Any:
    """Return the Celery app for a workflow's signature, or None for whichever is current.

    It imports nothing, since a signature may be made while ``sagas_modules`` are being imported.
    """
    claims = {each: each.claim_as_it_stands(workflow.__saga__) for each in list(candidates)[::-1]}
    if not any(claims.values()):
        return None
    return max(claims, key=claims.__getitem__).app_with_task(workflow)
