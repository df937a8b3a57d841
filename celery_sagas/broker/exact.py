"""Signatures and results as JSON that keeps what a task's own serializer would deliver.

Whatever Kombu's JSON holds exactly is stored in that form. The rest has an outer ``__type__``
that Kombu does not know, so a worker of an older release refuses it and cannot deliver it changed.
"""

from base64 import b64decode, b64encode
from collections.abc import Callable
from typing import Any

from celery import canvas
from kombu import serialization
from kombu.exceptions import SerializationError
from kombu.utils import json

from celery_sagas.broker import patches

CANVASES = ("chain", "group", "chord")
ERRORS = (TypeError, ValueError, RecursionError, SerializationError)

_MARK = "celery_sagas.exact"
_PREFIX = f'{{"__type__": "{_MARK}"'.encode()
_CONTAINERS: dict[str, Callable[[Any], Any]] = {
    each.__name__: each for each in (list, tuple, set, frozenset, dict)
}
_SCALARS = (str, int, float, bool, type(None))

# Given a dict, the serializer for its arguments if it is a signature.
Chooser = Callable[[Any], str | None]


def is_json(serializer: str) -> bool:
    """An unknown serializer counts too: publishing reports it, and another process may have it."""
    return patches.encoder_of(serializer) in (None, json.dumps)


def accepts(app: Any, serializer: str) -> bool:
    content_type = serialization.registry.name_to_type.get(serializer)
    accepted = app.conf.accept_content
    return accepted is not None and (serializer in accepted or content_type in accepted)


def delivered(value: Any, serializer: str) -> Any:
    """The value after a trip through the broker. Only bytes that are made here are decoded."""
    name = "json" if is_json(serializer) else serializer
    content_type, encoding, data = serialization.dumps(value, name)
    return serialization.loads(data, content_type, encoding, accept={content_type})


def dumps(app: Any, value: Any, serializer: str, choose: Chooser = lambda _: None) -> bytes:
    """Raises one of ``ERRORS`` for what cannot be stored."""
    packer = _Packer(app, choose)
    tree = packer.pack(value, serializer)
    stored = {"__type__": _MARK, "__value__": tree} if packer.needed else value
    return str(json.dumps(stored)).encode()


def dumps_as(earlier: bytes, app: Any, value: Any, choose: Chooser) -> bytes:
    """For a signature that has gained only plain options since it was stored as ``earlier``."""
    if earlier.startswith(_PREFIX):
        return dumps(app, value, "json", choose)
    return str(json.dumps(value)).encode()


def loads(app: Any, body: bytes) -> Any:
    if not body.startswith(_PREFIX):
        return json.loads(body)
    return _unpack(app, json.loads(body, object_hook=None)["__value__"])


class _Packer:
    """Writes all but JSON's scalars as ``[kind, content]``, so that no data looks like a tag."""

    def __init__(self, app: Any, choose: Chooser) -> None:
        self._app = app
        self._choose = choose
        self.needed = False

    def pack(self, value: Any, serializer: str) -> Any:
        kind = type(value)
        if kind in _SCALARS:
            return value
        if isinstance(value, dict) and (own := self._choose(value)):
            if is_json(serializer):
                return self._signature(value, own)
            if isinstance(value, canvas.Signature):  # An argument, which the task may call.
                self.needed = True
                return ["signature", self._signature(value, own)]
        if is_json(serializer):
            return self._as_json(value, serializer)
        if kind is dict:
            self.needed |= "__type__" in value or any(type(key) is not str for key in value)
            return ["dict", [self._all(entry, serializer) for entry in value.items()]]
        if kind in _CONTAINERS.values():
            self.needed |= kind is not list
            return [kind.__name__, self._all(value, serializer)]
        return self._object(value, serializer)

    def _all(self, values: Any, serializer: str) -> list[Any]:
        return [self.pack(each, serializer) for each in values]

    def _signature(self, signature: dict[str, Any], serializer: str) -> Any:
        # The kwargs of a canvas hold its tasks.
        arguments = ("args",) if signature.get("subtask_type") in CANVASES else ("args", "kwargs")

        def part(name: str, value: Any) -> Any:
            if name not in arguments:
                return self.pack(value, "json")
            if is_json(serializer):
                return ["json", json.dumps(value)]
            return self.pack(list(value) if name == "args" else value, serializer)

        return ["dict", [[name, part(name, value)] for name, value in signature.items()]]

    def _as_json(self, value: Any, serializer: str) -> Any:
        """Containers are still entered, since they may hold another task's signature."""
        if isinstance(value, list | tuple):
            return ["list", self._all(value, serializer)]
        if isinstance(value, dict) and all(type(key) is str and key != "__type__" for key in value):
            return ["dict", [self._all(entry, serializer) for entry in value.items()]]
        return ["json", json.dumps(value)]

    def _object(self, value: Any, serializer: str) -> Any:
        try:
            text = json.dumps(value)
            back = json.loads(text)
            equal = bool(back == value)
        except (TypeError, ValueError):
            text, back, equal = "", None, False
        if equal and type(back) is type(value) and _zone(back) == _zone(value):
            return ["json", text]
        if accepts(self._app, serializer):
            self.needed = True
            content_type, encoding, data = serialization.dumps(value, serializer)
            raw = data.encode(encoding) if isinstance(data, str) else data
            return ["encoded", [content_type, encoding, b64encode(raw).decode()]]
        if equal:
            return ["json", text]
        raise TypeError(
            f"a {type(value).__name__} can be read back only by {serializer}, which is not in "
            "this app's accept_content"
        )


def _zone(value: Any) -> object:
    return getattr(value, "tzinfo", None)


def _unpack(app: Any, tree: Any) -> Any:
    if not isinstance(tree, list):
        return tree
    kind, content = tree
    if kind == "json":
        return json.loads(content)
    if kind == "signature":
        return app.signature(_unpack(app, content))
    if kind == "encoded":
        content_type, encoding, data = content
        if not accepts(app, serialization.registry.type_to_name.get(content_type, content_type)):
            raise ValueError(f"it holds {content_type}, which is not in this app's accept_content")
        return serialization.loads(b64decode(data), content_type, encoding, accept={content_type})
    if kind == "dict":
        return {_unpack(app, key): _unpack(app, value) for key, value in content}
    return _CONTAINERS[kind](_unpack(app, each) for each in content)
