"""What is stored that the running code could not handle."""

from collections.abc import Iterator
from contextlib import suppress

from celery_sagas.admin.operations.census import Census
from celery_sagas.api.definition import SagaDefinition
from celery_sagas.api.registry import Registry
from celery_sagas.api.state import unknown_fields
from celery_sagas.api.workflow import ReceiveTimeout, Sleep
from celery_sagas.engine.rows import Address
from celery_sagas.instances.models import InstanceFilter
from celery_sagas.instances.search import InstanceSearch
from celery_sagas.messages.mailbox import MailRows
from celery_sagas.operations.names import Names
from celery_sagas.store.store import Store
from celery_sagas.timeouts.changes import view
from celery_sagas.timeouts.models import TimeoutFilter
from celery_sagas.timeouts.search import TimeoutSearch

# Every name is checked. Content is read for this many of each type, which shows a changed field.
# With no registry, a name stands for itself and not for its aliases too.
_AS_STORED = Names(Registry())
_SAMPLE = 100


def stranded(store: Store, registry: Registry) -> Iterator[str]:
    census = Census(store.sql)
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
        if saga is None and name in Sleep.__stored_names__ + ReceiveTimeout.__stored_names__:
            continue  # A workflow's own waits. The workflow has been named already.
        if saga is None or saga.timeout_class(name) is None:
            yield f"{owner} has no handler for {name} timeouts: {count:,} pending. {_alias(name)}"
        else:
            yield from _unreadable_payloads(store, saga, owner, name)
    for name, count in (*census.message_types(), *MailRows(store.sql).types()):
        if registry.message_class(name) is None:
            yield f"Nothing handles {name} messages: {count:,} waiting. {_alias(name)}"


def undeclared(store: Store, registry: Registry) -> Iterator[str]:
    """Stored fields that the code keeps but cannot read, as after a rename."""
    for name, _, _ in Census(store.sql).saga_types():
        if (saga := registry.saga(name)) is None:
            continue
        paths: set[str] = set()
        for _, state, version in _sample(store, name):
            with suppress(Exception):  # `stranded` reports state that cannot be read.
                paths.update(unknown_fields(saga.load(state, version)))
        if paths:
            listed = ", ".join(f'"{path}"' for path in sorted(paths))
            yield (
                f"The stored state of {name} has fields that {saga.cls.__name__} does not "
                f"declare: {listed:.500}. They are kept, but no handler sees them. Raise the "
                "class's version=, and move or remove them in upgrade_state."
            )


def _alias(name: str) -> str:
    return f'If the class was renamed, give it aliases=["{name}"].'


def _sample(store: Store, name: str) -> Iterator[tuple[str, bytes, int]]:
    """Some instances' keys, states and state versions."""
    search = InstanceSearch(_AS_STORED, InstanceFilter(saga=name, status="unfinished"))
    sample = search.page(store.sql, None, _SAMPLE)
    for row in store.sagas.read([Address(name, row.key) for row in sample]):
        if row.state is not None:
            yield row.key, row.state, row.state_version


def _unreadable_state(store: Store, saga: SagaDefinition, name: str) -> Iterator[str]:
    for key, state, version in _sample(store, name):
        try:
            saga.load(state, version)
        except Exception as error:  # upgrade_state is the user's code
            yield (
                f'The state of {name} "{key}" cannot be read: {error} '
                "Raise the class's version= and convert it in upgrade_state."
            )
            return


def _unreadable_payloads(
    store: Store, saga: SagaDefinition, owner: str, name: str
) -> Iterator[str]:
    where = TimeoutFilter(saga=owner, type=name)
    for row in TimeoutSearch(_AS_STORED, where, store.now()).page(store.sql, None, _SAMPLE):
        if view(row, row.due_at, saga).message is None:
            yield f"Timeout {row.id} no longer fits {name}. Give new fields defaults."
            return
