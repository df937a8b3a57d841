"""Loading and saving sagas' state, once for a run of messages where that changes no result."""

import gc
import sys
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum
from functools import cache
from typing import Any, get_args, get_origin

from celery_sagas.api import keys
from celery_sagas.api.definition import SagaDefinition
from celery_sagas.api.errors import InvalidArgument, Unrecoverable
from celery_sagas.api.saga import Saga
from celery_sagas.api.scopes import Ending
from celery_sagas.core import journal
from celery_sagas.core.decide import Attempt, RunAlone
from celery_sagas.core.draft import Draft
from celery_sagas.core.effects import Carry, Save
from celery_sagas.core.route import known
from celery_sagas.core.rows import Address
from celery_sagas.features import lookups

_SCALARS = (str, int, float, bool, bytes, type(None))


@dataclass(slots=True)
class Held:
    definition: SagaDefinition
    saga: Saga
    # The types of its fields as loaded, the handler that last changed it, and how many have.
    types: list[type]
    label: str = ""
    turns: int = 0


def take(attempt: Attempt, address: Address, blank: Saga | None, label: str) -> Held:
    draft = attempt.draft
    if carry := draft.carried.get(address):
        held, attempt.inherits = _unspoiled(carry), True
    else:
        definition = known(draft.setup.registry.saga(address.saga_type), address.saga_type)
        row = draft.sagas[address]
        saga = definition.load(row.state or b"", row.state_version) if blank is None else blank
        held = Held(definition, saga, _types(saga) if address in attempt.awaited else [])
    held.label, held.turns = label, held.turns + 1
    return held


def put_back(attempt: Attempt, address: Address, held: Held, ending: Ending | None) -> None:
    _check_key(held.saga, address, held.label)
    draft = attempt.draft
    # The index and a full journal follow each change.
    full = journal.is_full(draft, address.saga_type)
    may_wait = not (ending or full or held.definition.lookups)
    if may_wait and address in attempt.awaited and _is_as_if_loaded(held):
        draft.add(Carry(address, held, held.turns))
    elif ending != "complete":
        save(draft, address, held)
    elif full:
        # Only the journal will have this state, so it need not be one that could be stored.
        with suppress(Unrecoverable):
            save(draft, address, held)


def save_carried(draft: Draft, only: Address | None = None) -> None:
    """For the sagas whose later rows did not reach a handler after all."""
    for carry in list(filter(None, draft.carried.values())):
        if only in (None, carry.address):
            save(draft, carry.address, _unspoiled(carry))


def save(draft: Draft, address: Address, held: Held) -> None:
    try:
        state = held.definition.dump(held.saga, draft.setup.settings.max_bytes)
        lookups.index(draft, address, held.saga)
    except InvalidArgument as error:
        raise Unrecoverable(f"{held.label} left state that cannot be stored. {error}") from None
    draft.add(Save(address, state, held.definition.version))


def _unspoiled(carry: Carry) -> Held:
    held: Held = carry.held
    if held.turns != carry.turns:
        raise RunAlone
    return held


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


def _types(saga: Saga) -> list[type]:
    return list(map(type, vars(saga).values()))


def _is_as_if_loaded(held: Held) -> bool:
    """Whether the next handler would see no difference from an object that was stored and read.

    Storing would convert a field of another type, drop private attributes, turn a zone into an
    offset, and copy whatever the object shares with itself, a message or a module.
    """
    saga, flat = held.saga, _flat_fields(type(held.saga))
    if saga.__pydantic_private__ or _types(saga) != held.types:
        return False
    level = [value for value in vars(saga).values() if type(value) not in _SCALARS]
    zones = [getattr(value, "tzinfo", None) for value in level]
    if not all(zone is None or zone.utcoffset(None) is not None for zone in zones):
        return False
    leaves = {id(getattr(saga, name)) for name in flat}
    while level := [each for each in level if _can_change(each)]:
        if _most_references(level) > _UNSHARED:
            return False
        level = gc.get_referents(*[each for each in level if id(each) not in leaves])
    return True


def _can_change(value: object) -> bool:
    return type(value).__hash__ is None or (
        gc.is_tracked(value) and not isinstance(value, type | Enum)
    )


def _most_references(values: list[Any]) -> int:
    return max(map(sys.getrefcount, values))


# One reference from its owner, one from our list, and those that counting takes.
_UNSHARED = _most_references([[]]) + 1


@cache
def _flat_fields(cls: type[Saga]) -> list[str]:
    """Those that hold only scalars, and so need not be searched however long they are."""
    return [
        name
        for name, field in cls.model_fields.items()
        if get_origin(field.annotation) in (list, set, dict)
        and all(each in _SCALARS for each in get_args(field.annotation) or [Any])
    ]
