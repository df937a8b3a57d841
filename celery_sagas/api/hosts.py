"""Finding the endpoint on which a workflow's ``delay`` starts it."""

from __future__ import annotations

from typing import Protocol
from weakref import WeakKeyDictionary

from celery_sagas.api.errors import ConfigurationError
from celery_sagas.api.handle import Host
from celery_sagas.api.saga import Saga


class Candidate(Host, Protocol):
    def claim_on(self, saga: type[Saga]) -> int:
        """Return 0 unless it has the saga, and otherwise the more, the likelier it is meant."""


# Oldest first.
candidates: WeakKeyDictionary[Candidate, None] = WeakKeyDictionary()


def host_of(saga: type[Saga]) -> Host:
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
