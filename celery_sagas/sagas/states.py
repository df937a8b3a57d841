"""Loading a saga's state for a handler, and saving what the handler has left."""

from contextlib import suppress

from celery_sagas.api import keys
from celery_sagas.api.errors import InvalidArgument, Unrecoverable
from celery_sagas.api.saga import Saga
from celery_sagas.api.scopes import Ending
from celery_sagas.engine import journal
from celery_sagas.engine.draft import Draft
from celery_sagas.engine.effects import Save
from celery_sagas.engine.route import registered_saga
from celery_sagas.engine.rows import Address
from celery_sagas.lookups import indexing


def load(draft: Draft, address: Address) -> Saga:
    """Make a new object from the stored state, so that no handler sees another's."""
    row = draft.sagas[address]
    definition = registered_saga(draft.setup.registry, address.saga_type)
    return definition.load(row.state or b"", row.state_version)


def save(
    draft: Draft, address: Address, saga: Saga, label: str, ending: Ending | None = None
) -> None:
    """Store the state that the handler with this label has left."""
    _check_key(saga, address, label)
    if ending != "complete" or saga.__published__():
        _store(draft, address, saga, label)
        return
    # Only the journal and ``erase`` need this state, so it need not be one that could be stored.
    with suppress(InvalidArgument):
        indexing.index(draft, address, saga)
    if journal.is_full(draft, address.saga_type):
        with suppress(Unrecoverable):
            _store(draft, address, saga, label)


def _store(draft: Draft, address: Address, saga: Saga, label: str) -> None:
    definition = registered_saga(draft.setup.registry, address.saga_type)
    try:
        state = definition.dump(saga, draft.setup.settings.max_bytes)
        indexing.index(draft, address, saga)
    except InvalidArgument as error:
        raise Unrecoverable(f"{label} left state that cannot be stored. {error}") from None
    draft.add(Save(address, state, definition.version))


def _check_key(saga: Saga, address: Address, label: str) -> None:
    try:
        if keys.key_of(saga) == address.key:
            return
        # A key field may have been given the same value in another type.
        values = [getattr(saga, field) for field in saga.__key_fields__]
        if keys.key_of(keys.blank(type(saga), values)) == address.key:
            return
    except ValueError:
        pass
    fields = ", ".join(f'"{field}"' for field in saga.__key_fields__)
    raise Unrecoverable(
        f"{label} changed the key {fields} of {type(saga).__name__}, which never changes. "
        "Complete this saga and start another."
    )
