"""The lines that messages wait in, and the hints that say which saga a row is for.

A lane is a number. Its upper half comes from the row's type. Its lower half says how to find the
row's sagas: by decoding it, in the rows that name them, or by ``key_hash``. In the last case it
is a fingerprint of the sender's routing, which a worker trusts only if its own is the same.
"""

from collections.abc import Iterable, Mapping
from functools import lru_cache
from hashlib import blake2b

from celery_sagas.api import keys
from celery_sagas.api.definition import SagaDefinition
from celery_sagas.api.errors import Unrecoverable, subclasses
from celery_sagas.api.message import Message
from celery_sagas.api.registry import Receivers, Registry

UNROUTED, RECORDED = 0, 0xFFFF_FFFF
# The key_hash of a failed row whose sagas have different keys.
SEVERAL_KEYS = -1


def hash_of(text: str) -> int:
    """Return a 63-bit hash. Two keys that share one can only make a timeout wait a little."""
    digest = blake2b(text.encode("utf-8", "surrogatepass"), digest_size=8).digest()
    return int.from_bytes(digest, "big") >> 1


def lane_of(type_name: str, routing: int) -> int:
    return hash_of(type_name) & ~RECORDED | routing


def hint(
    registry: Registry, message: Message, headers: Mapping[str, str]
) -> tuple[int, int | None]:
    """The lane and key hash of a message that is ready now. Lane 0 if there can be no hint."""
    receivers = registry.receivers(type(message))
    routing = _fingerprint(type(message), receivers)
    try:
        found = {
            saga.correlate(handler, message, headers)[0]
            for saga, handler in (receivers.sagas if routing else ())
        }
    except Unrecoverable:
        return 0, None
    if len(found) != 1:
        return 0, None
    return lane_of(message.__stored_names__[0], routing), hash_of(found.pop())


def trusted(registry: Registry, sagas: Iterable[SagaDefinition]) -> dict[int, int]:
    """For each type that these sagas take: its unrouted lane, and the one with our own hints."""
    classes = {each for saga in sagas for cls in saga.handlers for each in subclasses(cls)}
    return {
        lane_of(name, UNROUTED): lane_of(
            name, _fingerprint(cls, registry.receivers(cls)) or RECORDED
        )
        for cls in classes
        for name in cls.__stored_names__
    }


def unhinted_ranges(ours: Mapping[int, int]) -> list[tuple[int, int]]:
    """Return the ranges of the lanes that need decoding, each as its first and last lane."""
    below = [(unrouted, hinted - 1) for unrouted, hinted in ours.items()]
    above = [(hinted + 1, (hinted | RECORDED) - 1) for hinted in ours.values()]
    return [(low, high) for low, high in below + above if low <= high]


def needs_decoding(lane: int, ours: Mapping[int, int]) -> bool:
    """Whether a lane may hold messages for the sagas, with no hint that can be trusted."""
    return lane & RECORDED != RECORDED and ours.get(lane & ~RECORDED, lane) != lane


@lru_cache(maxsize=4096)
def _fingerprint(cls: type[Message], receivers: Receivers) -> int:
    """Return a hash of how the class's keys are found.

    It is UNROUTED if users' code has a say in a key, since we cannot tell when that code changes.
    """
    facts: list[object] = []
    for saga, handler in receivers.sagas:
        mark, fields = handler.mark, saga.cls.__key_fields__
        names = keys.spread(mark.key or fields, len(fields))
        if (
            mark.by
            or callable(mark.key)
            or any(isinstance(getattr(cls, n, None), property) for n in names)
        ):
            return UNROUTED
        for model, used in ((saga.cls, fields), (cls, names)):
            hooks = model.__pydantic_decorators__
            checked = {f for each in hooks.field_validators.values() for f in each.info.fields}
            found = [model.model_fields[name] for name in used if name in model.model_fields]
            if hooks.model_validators or checked & {"*", *used} or any(f.metadata for f in found):
                return UNROUTED
            strings = {k: v for k, v in model.model_config.items() if "str" in k}
            facts.append(([str(each.annotation) for each in found], strings))
        facts.append((saga.name, list(names), mark.header))
    return 1 + hash_of(repr(facts)) % (RECORDED - 1) if facts else UNROUTED
