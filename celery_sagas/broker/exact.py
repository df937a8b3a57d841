"""Signatures and results as JSON that keeps what a task's own serializer would deliver.

The form is Kombu's JSON, with a few more ``__type__`` tags for values that it would change, such as
a pickled task's tuple. So the signature of an ordinary JSON task is stored as Celery would send it.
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

_OURS = "celery_sagas."
_TAG_TEXT = f'"__type__": "{_OURS}'
# Format 2 stored some values as a tree of [kind, content] pairs, under this one tag.
_TREE = f'{{{_TAG_TEXT}exact"'.encode()
_CONTAINERS: dict[str, Callable[[Any], Any]] = {
    each.__name__: each for each in (list, tuple, set, frozenset, dict)
}
_SCALARS = (str, int, float, bool, type(None))

# Given a dict, the serializer for its arguments if it is a signature.
Chooser = Callable[[Any], str | None]


def is_json(serializer: str) -> bool:
    """Return whether a serializer is Kombu's JSON, or is unknown here and left to publishing."""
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


def dumps(app: Any, value: Any, serializer: str, choose: Chooser | None = None) -> bytes:
    """Return the value's stored form, or raise one of ``ERRORS`` if it has none."""
    packer = _Packer(app, choose)
    text = str(json.dumps(packer.pack(value, serializer)))
    # A JSON task's arguments are not entered, and must not be able to pose as a pickled object.
    if text.count(_TAG_TEXT) != packer.tags:
        raise ValueError(f'a "__type__" that begins with "{_OURS}" is reserved')
    return text.encode()


def loads(app: Any, body: bytes) -> Any:
    if body.startswith(_TREE):
        return _from_tree(app, json.loads(body, object_hook=None)["__value__"])
    if _TAG_TEXT.encode() not in body:
        return json.loads(body)

    def restore(entries: dict[str, Any]) -> Any:
        tag = entries.get("__type__")
        if isinstance(tag, str) and tag.startswith(_OURS) and len(entries) == 2:
            return _restored(app, tag.removeprefix(_OURS), entries["__value__"])
        return json.object_hook(entries)

    return json.loads(body, object_hook=restore)


class _Packer:
    """Puts a tag in place of each value that JSON would not give back as its serializer does."""

    def __init__(self, app: Any, choose: Chooser | None) -> None:
        self._app = app
        self._choose = choose
        self.tags = 0

    def pack(self, value: Any, serializer: str) -> Any:
        return (
            self._around_signatures(value)
            if is_json(serializer)
            else self._exact(value, serializer)
        )

    def _around_signatures(self, value: Any) -> Any:
        """JSON's containers are entered only because they may hold another task's signature."""
        if self._choose is None or type(value) in _SCALARS:
            return value
        if isinstance(value, list | tuple):
            return [self._around_signatures(each) for each in value]
        if not isinstance(value, dict):
            return value
        if own := self._choose(value):
            return self._signature(value, own)
        return {key: self._around_signatures(each) for key, each in value.items()}

    def _signature(self, signature: dict[str, Any], serializer: str) -> Any:
        # The kwargs of a canvas hold its tasks.
        arguments = ("args",) if signature.get("subtask_type") in CANVASES else ("args", "kwargs")

        def part(name: str, value: Any) -> Any:
            if name not in arguments:
                return self._around_signatures(value)
            if is_json(serializer):
                return value
            return self._exact(list(value) if name == "args" else value, serializer)

        return {name: part(name, value) for name, value in signature.items()}

    def _exact(self, value: Any, serializer: str) -> Any:
        kind = type(value)
        if kind in _SCALARS:
            return value
        if isinstance(value, canvas.Signature) and self._choose and (own := self._choose(value)):
            # An argument, which the task may call.
            return self._tag("signature", self._signature(value, own))
        if kind is dict and all(type(key) is str and key != "__type__" for key in value):
            return {key: self._exact(each, serializer) for key, each in value.items()}
        if kind not in _CONTAINERS.values():
            return self._object(value, serializer)
        members = map(list, value.items()) if kind is dict else value
        content = [self._exact(each, serializer) for each in members]
        return content if kind is list else self._tag(kind.__name__, content)

    def _object(self, value: Any, serializer: str) -> Any:
        try:
            back = json.loads(json.dumps(value))
            equal = bool(back == value)
        except (TypeError, ValueError):
            back, equal = None, False
        if equal and type(back) is type(value) and _zone(back) == _zone(value):
            return value
        if accepts(self._app, serializer):
            content_type, encoding, data = serialization.dumps(value, serializer)
            raw = data.encode(encoding) if isinstance(data, str) else data
            return self._tag("encoded", [content_type, encoding, b64encode(raw).decode()])
        if equal:
            return value
        raise TypeError(
            f"a {type(value).__name__} can be read back only by {serializer}, which is not in "
            "this app's accept_content"
        )

    def _tag(self, kind: str, content: Any) -> dict[str, Any]:
        self.tags += 1
        return {"__type__": _OURS + kind, "__value__": content}


def _zone(value: Any) -> object:
    return getattr(value, "tzinfo", None)


def _restored(app: Any, kind: str, content: Any) -> Any:
    if kind == "signature":
        return app.signature(content)
    if kind != "encoded":
        return _CONTAINERS[kind](content)
    content_type, encoding, data = content
    if not accepts(app, serialization.registry.type_to_name.get(content_type, content_type)):
        raise ValueError(f"it holds {content_type}, which is not in this app's accept_content")
    return serialization.loads(b64decode(data), content_type, encoding, accept={content_type})


def _from_tree(app: Any, tree: Any) -> Any:
    if not isinstance(tree, list):
        return tree
    kind, content = tree
    if kind == "json":
        return json.loads(content)
    if kind == "signature":
        content = _from_tree(app, content)
    elif kind == "dict":
        content = [(_from_tree(app, key), _from_tree(app, value)) for key, value in content]
    elif kind != "encoded":
        content = [_from_tree(app, each) for each in content]
    return _restored(app, kind, content)
