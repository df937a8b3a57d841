"""Checking how an operator's call names a saga, a page and its author."""

from contextlib import suppress

from celery_sagas.api import keys
from celery_sagas.api.definition import SagaDefinition
from celery_sagas.api.errors import InvalidArgument, suggestion
from celery_sagas.api.limits import check_name
from celery_sagas.api.registry import Registry
from celery_sagas.api.saga import Saga, saga_class
from celery_sagas.core.rows import Cause

_LONGEST_TEXT = 4096


def saga_names(registry: Registry, saga: object) -> tuple[str, ...]:
    if isinstance(saga, str):
        return registry.saga_names(saga)
    return () if saga is None else saga_class(saga).__stored_names__


def definition(registry: Registry, cls: type[Saga]) -> SagaDefinition:
    """A process that only reads need not have registered the class."""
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
