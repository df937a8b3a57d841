"""What is stored that the running code could not handle."""

from collections.abc import Iterator

from celery_sagas.api.definition import SagaDefinition
from celery_sagas.api.registry import Registry
from celery_sagas.api.timeouts import view
from celery_sagas.core.rows import Address
from celery_sagas.store.search.census import Census
from celery_sagas.store.search.sagas import SagaQuery, SagaSearch
from celery_sagas.store.search.timeouts import TimeoutQuery, TimeoutSearch
from celery_sagas.store.store import Store

# Every name is checked. Content is read for this many of each type, which shows a changed field.
_SAMPLE = 100


def stranded(store: Store, registry: Registry) -> Iterator[str]:
    census = Census(store)
    for name, count, version in census.saga_types():
        saga = registry.saga(name)
        if saga is None:
            yield f"No saga is registered as {name}: {count:,} live. {_alias(name)}"
        elif version > saga.version:
            yield f"{name} has state of version {version}, and this code has {saga.version}."
        else:
            yield from _unreadable_state(store, saga, name)
    for owner, name, count in census.timeout_types():
        saga = registry.saga(owner)
        if saga is None or saga.timeout_class(name) is None:
            yield f"{owner} has no handler for {name} timeouts: {count:,} pending. {_alias(name)}"
        else:
            yield from _unreadable_payloads(store, saga, owner, name)
    for name, count in census.message_types():
        if registry.message_class(name) is None:
            yield f"Nothing handles {name} messages: {count:,} waiting. {_alias(name)}"


def _alias(name: str) -> str:
    return f'If the class was renamed, give it aliases=["{name}"].'


def _unreadable_state(store: Store, saga: SagaDefinition, name: str) -> Iterator[str]:
    sample = SagaSearch(store).page(SagaQuery(("live", "aborting"), [name]), None, _SAMPLE)
    for row in store.sagas.read([Address(name, row.key) for row in sample]):
        try:
            if row.state is not None:
                saga.load(row.state, row.state_version)
        except Exception as error:  # upgrade_state is the user's code
            yield (
                f'The state of {name} "{row.key}" cannot be read: {error} '
                "Raise the class's version= and convert it in upgrade_state."
            )
            return


def _unreadable_payloads(
    store: Store, saga: SagaDefinition, owner: str, name: str
) -> Iterator[str]:
    query = TimeoutQuery(saga_types=[owner], types=[name])
    for row in TimeoutSearch(store).page(query, _SAMPLE):
        if view(row, row.due_at, saga).message is None:
            yield f"Timeout {row.id} no longer fits {name}. Give new fields defaults."
            return
