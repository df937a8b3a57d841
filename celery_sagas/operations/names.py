"""Checking the names, keys and authors that operators give, and finding what is stored."""

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress

from celery_sagas.api import keys
from celery_sagas.api.definition import SagaDefinition
from celery_sagas.api.errors import InvalidArgument, subclasses, suggestion
from celery_sagas.api.limits import check_name, escape
from celery_sagas.api.lookups import lock_name, saga_name_in
from celery_sagas.api.message import Message
from celery_sagas.api.registry import Registry
from celery_sagas.api.saga import Saga, saga_class
from celery_sagas.engine.rows import Cause

_LONGEST_TEXT = 4096


def saga_names(registry: Registry, saga: object) -> tuple[str, ...]:
    if isinstance(saga, str):
        return registry.saga_names(saga)
    return () if saga is None else saga_class(saga).__stored_names__


def definition_of(registry: Registry, cls: type[Saga]) -> SagaDefinition:
    """Return the class's definition, even in a process that has not registered the class."""
    found = registry.saga(cls.__stored_names__[0])
    return found if found and found.cls is cls else SagaDefinition(cls)


def key_text(cls: type[Saga], key: object) -> str:
    try:
        return keys.key_of(keys.blank(cls, keys.spread(key, len(cls.__key_fields__))))
    except InvalidArgument as error:
        raise InvalidArgument(f"{key!r:.100} is not a key of {cls.__name__}: {error}") from None


def key_texts(registry: Registry, saga: object, key: object) -> list[str]:
    """How the key may be stored: as given, or as the type that a saga declares for it."""
    if saga is None or isinstance(saga, str):
        classes = [each.cls for each in registry.sagas if saga is None or saga in each.names]
    else:
        classes = [saga_class(saga)]
    parts = [keys.key_part(part) for part in (key if isinstance(key, tuple) else (key,))]
    texts = {parts[0] if len(parts) == 1 else keys.join_key(parts)}
    for cls in classes:
        with suppress(InvalidArgument):
            texts.add(key_text(cls, key))
    return sorted(texts)


def check_limit(limit: int | None) -> None:
    if limit is not None and (type(limit) is not int or limit < 0):
        raise InvalidArgument(f"limit={limit!r} is not a whole number from 0.")


def check_text(what: str, text: object) -> str:
    if not isinstance(text, str):
        raise InvalidArgument(f"{what} must be a string, not {type(text).__name__}.")
    if len(text) > _LONGEST_TEXT:
        raise InvalidArgument(f"{what} is over the limit of {_LONGEST_TEXT} characters.")
    return text


def operator(actor: str | None, reason: str | None) -> Cause:
    reason = reason and check_text("The reason", reason)
    return Cause(actor=actor and check_name("actor", actor), reason=reason)


def check_choice(name: str, value: object, choices: tuple[str, ...]) -> None:
    if value is not None and value not in choices:
        guess = suggestion(str(value), choices)
        raise InvalidArgument(f"{name}={value!r} is not one of {', '.join(choices)}.{guess}")


class Names:
    """Finds the stored names and keys that a filter means. None, which means any, gives None.

    Text that a person typed may differ in letter case, punctuation or spacing, unless ``exact``.
    A name that the code does not know stands as it is.
    """

    def __init__(self, registry: Registry, *, exact: bool = False) -> None:
        self._registry, self._exact = registry, exact

    def sagas(self, saga: object) -> Sequence[str] | None:
        if isinstance(saga, str):
            return _spellings(saga, [each.names for each in self._registry.sagas], self._exact)
        return saga_names(self._registry, saga) or None

    def no_such_saga(self, typed: str | None) -> str:
        known = [saga.name for saga in self._registry.sagas]
        return f'No saga is registered as "{typed}".{suggestion(typed or "", known)}'

    def sagas_and_lookups(self, typed: object) -> Sequence[str] | None:
        """With the names under which messages wait for a value of one of the saga's lookups."""
        names = self.sagas(typed)
        saga = self._registry.saga(names[0]) if names else None
        return [*saga.names, *(lock_name(saga.name, e) for e in saga.lookups)] if saga else names

    def types(self, typed: str | None) -> Sequence[str] | None:
        known = [cls.__stored_names__ for cls in self.message_classes()] if typed else []
        return _spellings(typed, known, self._exact)

    def keys(self, saga: object, typed: object) -> Sequence[str] | None:
        """As typed, and as each saga's key type writes it: 007 finds 7, and a,b finds a pair."""
        if typed is None:
            return None
        if self._exact or not isinstance(typed, str):
            return key_texts(self._registry, saga, typed)
        names = self.sagas(saga)
        texts = {check_name("A key", typed), typed.strip()}
        for definition in self._registry.sagas:
            if names is None or definition.name in names:
                for reading in _readings(typed.strip(), len(definition.cls.__key_fields__)):
                    with suppress(InvalidArgument):
                        texts.add(key_text(definition.cls, reading))
        return sorted(texts)

    def message_classes(self) -> list[type[Message]]:
        """Those that this endpoint receives."""
        declared = [cls for types in self._registry.handlers.values() for cls in types]
        for saga in self._registry.sagas:
            declared += [*saga.handlers, *saga.timeout_handlers]
        return list(dict.fromkeys(cls for base in declared for cls in subclasses(base)))

    def message_class(self, typed: str) -> type[Message]:
        """The class of that name: one that is received here, or else any that is imported."""
        for classes in (self.message_classes(), list(subclasses(Message))):
            names = _spellings(typed, [cls.__stored_names__ for cls in classes]) or ()
            if found := [cls for cls in classes if cls.__stored_names__ == names]:
                return found[-1]
        known = sorted(cls.__stored_names__[0] for cls in self.message_classes())
        raise InvalidArgument(
            f'No message type is named "{typed}".{suggestion(typed, known)} '
            f"This endpoint knows: {', '.join(known) or 'none'}."
        )


def type_and_lookup(stored: str) -> tuple[str, str | None]:
    name = saga_name_in(stored)
    return name, None if name == stored else stored.rpartition(".")[2]


def exact(what: str, typed: str | None) -> Sequence[str] | None:
    return None if typed is None else [check_name(what, typed)]


def ids(typed: str | None) -> Sequence[str] | None:
    # No id has a NUL, which PostgreSQL would refuse rather than not find.
    return None if typed is None else [escape(check_name("An id", typed.strip().lower()))]


def _spellings(
    typed: str | None, known: list[tuple[str, ...]], exact: bool = False
) -> Sequence[str] | None:
    if typed is None:
        return None
    check_name("A type name", typed)
    same = [names for names in known if typed in names]
    alike = {names for names in known if simplified(typed) in map(simplified, names)}
    return same[0] if same else alike.pop() if len(alike) == 1 and not exact else (typed,)


def _readings(typed: str, parts: int) -> Iterator[object]:
    if parts == 1:
        yield typed
        return
    yield [part.strip() for part in typed.split(",")]
    with suppress(ValueError):
        yield json.loads(typed, parse_float=str)


def simplified(name: str) -> str:
    """What `Due date`, `due_date` and `dueDate` have in common."""
    return "".join(filter(str.isalnum, name.casefold()))
