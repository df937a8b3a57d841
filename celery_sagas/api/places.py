"""What a model declares at each place in a value, read from pydantic's core schema."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from enum import Enum, Flag
from functools import cached_property
from typing import Any

from pydantic import BaseModel

Schema = dict[str, Any]

_ANY: Schema = {"type": "any"}
# Under these keys a schema has others for the very same value.
_SAME_VALUE = ("schema", "lax_schema", "json_schema", "choices", "steps", "arguments_schema")
_INSIDE = ("items_schema", "keys_schema", "values_schema", "extras_schema", "fields")
_WITH_FIELDS = {"model-fields", "dataclass-args", "typed-dict"}
_MAPPINGS = {"dict", "ordered-dict", "frozendict", "counter"}
_COLLECTIONS = {"list", "tuple", "set", "frozenset", "deque", "generator"}

# Both lists say what is known to be harmless, so that anything new in pydantic is checked.
_EXACT_TYPES = {
    *("none", "bool", "int", "float", "decimal", "str", "bytes", "uuid", "date", "timedelta"),
    *("enum", "literal", "list", "tuple", "set", "frozenset", "dict", "nullable", "default"),
    *("model-field", "definition-ref"),
}
_HARMLESS_OPTIONS = {
    *("type", "ref", "schema_ref", "metadata", "schema", *_INSIDE, "variadic_item_index"),
    *("default", "default_factory", "default_factory_takes_data", "validate_default", "frozen"),
    *("gt", "ge", "lt", "le", "min_length", "max_length", "pattern", "version", "allow_inf_nan"),
    *("max_digits", "decimal_places", "cls", "members", "sub_type", "missing", "expected"),
    "microseconds_precision",
}


class SchemaPlace:
    """A field or an item, with every schema that a value there may have been read by."""

    def __init__(self, schemas: Iterable[Schema], definitions: dict[str, Schema]) -> None:
        self._definitions = definitions
        self._roots = list(schemas)
        self._schemas = list(self._reach(self._roots, _SAME_VALUE, stop=("model", "dataclass")))
        self._children: dict[tuple[str, object], SchemaPlace] = {}
        self.untyped = any(_is_untyped(schema) for schema in self._schemas)

    @cached_property
    def types(self) -> frozenset[str]:
        """The schema types here and at any depth below."""
        return frozenset(schema["type"] for schema in self._below())

    @cached_property
    def holds_records(self) -> bool:
        return bool(self.types & {"model", "dataclass"})

    @cached_property
    def holds_fields(self) -> bool:
        return bool(self.types & _WITH_FIELDS)

    @cached_property
    def exact(self) -> bool:
        """Whether JSON holds every valid value exactly, given the settings of a ``Message``."""
        return all(map(_is_exact, self._below()))

    def inside(self, cls: type) -> SchemaPlace:
        """The fields of a model or dataclass of that class, or the value of a root model."""
        if ("inside", cls) not in self._children:
            found = [each["schema"] for each in self._schemas if _describes(each, cls)]
            self._children["inside", cls] = SchemaPlace(found, self._definitions)
        return self._children["inside", cls]

    def keys(self) -> SchemaPlace:
        if ("keys", None) not in self._children:
            maps = (each for each in self._schemas if each["type"] in _MAPPINGS or self.untyped)
            found = [each.get("keys_schema", _ANY) for each in maps]
            self._children["keys", None] = SchemaPlace(found, self._definitions)
        return self._children["keys", None]

    def at(self, step: object) -> SchemaPlace:
        """The place of the item with that index, key or field name."""
        step = step if step in self._named else None
        if ("at", step) not in self._children:
            found = (inner for each in self._schemas for inner in _at(each, step))
            self._children["at", step] = SchemaPlace(found, self._definitions)
        return self._children["at", step]

    @cached_property
    def input_names(self) -> frozenset[object]:
        """The keys that the fields here are read from: their names and their aliases."""
        names: set[object] = set()
        for schema in self._schemas:
            for name, field in _fields(schema).items():
                alias = field.get("validation_alias", name)
                paths = alias if isinstance(alias, list) else [alias]
                names |= {name, *(path[0] if isinstance(path, list) else path for path in paths)}
        return frozenset(names)

    @cached_property
    def has_fields(self) -> bool:
        return any(schema["type"] in _WITH_FIELDS for schema in self._schemas)

    @cached_property
    def _named(self) -> frozenset[object]:
        return frozenset(name for schema in self._schemas for name in _fields(schema))

    def _below(self) -> Iterator[Schema]:
        return self._reach(self._roots, (*_SAME_VALUE, *_INSIDE))

    def _reach(
        self, schemas: list[Schema], keys: tuple[str, ...], stop: tuple[str, ...] = ()
    ) -> Iterator[Schema]:
        waiting, seen = list(schemas), set()
        while waiting:
            schema = waiting.pop()
            if id(schema) in seen:
                continue
            seen.add(id(schema))
            yield schema
            if schema.get("type") == "definition-ref":
                waiting.append(self._definitions[schema["schema_ref"]])
            elif schema.get("type") not in stop:
                waiting.extend(inner for key in keys for inner in _schemas_in(schema.get(key)))


def place_of(cls: type[BaseModel]) -> SchemaPlace:
    """Return the model's root place. It is kept on the class, which a cache would keep alive."""
    if "__stored_place__" not in vars(cls):
        cls.model_rebuild()
        schema: Any = cls.__pydantic_core_schema__
        definitions = {each["ref"]: each for each in schema.get("definitions", ())}
        cls.__stored_place__ = SchemaPlace([schema], definitions)  # type: ignore[attr-defined]
    place: SchemaPlace = vars(cls)["__stored_place__"]
    return place


def _schemas_in(holder: Any) -> Iterator[Schema]:
    if isinstance(holder, dict) and isinstance(holder.get("type"), str):
        yield holder
    elif isinstance(holder, dict) and isinstance(holder.get("name"), str):
        yield from _schemas_in(holder["schema"])  # A NamedTuple's field, in pydantic 2.11.
    elif isinstance(holder, dict | list | tuple):
        for each in holder.values() if isinstance(holder, dict) else holder:
            yield from _schemas_in(each)


def _describes(schema: Schema, cls: type) -> bool:
    return schema["type"] in ("model", "dataclass") and schema["cls"] is cls


def _is_untyped(schema: Schema) -> bool:
    # SkipValidation[date] is an "any" too, but with a serializer, and it declares a type.
    bare_json = schema["type"] == "json" and "schema" not in schema
    return bare_json or (schema["type"] == "any" and "serialization" not in schema)


def _fields(schema: Schema) -> dict[object, Schema]:
    """The parts that have a schema of their own, by name or by position."""
    kind = schema["type"]
    if kind in ("model-fields", "typed-dict"):
        return dict(schema["fields"])
    if kind == "dataclass-args":
        return {field["name"]: field for field in schema["fields"]}
    if kind in ("named-tuple", "arguments"):
        fields = schema["fields" if kind == "named-tuple" else "arguments_schema"]
        return {index: field["schema"] for index, field in enumerate(fields)}
    if kind == "tuple" and "variadic_item_index" not in schema:
        return dict(enumerate(schema["items_schema"]))
    return {}


def _at(schema: Schema, step: object) -> Iterator[Schema]:
    kind, fields = schema["type"], _fields(schema)
    if step in fields:
        yield fields[step]
    elif _is_untyped(schema):
        yield _ANY
    elif kind in ("model-fields", "typed-dict"):
        yield schema.get("extras_schema", _ANY)
    elif kind in _MAPPINGS:
        yield schema.get("values_schema", _ANY)
    elif kind in _COLLECTIONS and not fields:
        yield from _schemas_in(schema.get("items_schema", _ANY))


def _is_exact(schema: Schema) -> bool:
    kind = schema["type"]
    if kind not in _EXACT_TYPES or not schema.keys() <= _HARMLESS_OPTIONS:
        return False
    if kind == "dict":
        keys = schema.get("keys_schema", _ANY)["type"]
        return keys in ("str", "int", "uuid") and "values_schema" in schema
    if kind == "enum":
        cls: type[Enum] = schema["cls"]
        return not issubclass(cls, Flag) and {type(each.value) for each in cls} in ({str}, {int})
    if kind == "literal":
        return {type(each) for each in schema["expected"]} <= {str, int}
    return kind not in _COLLECTIONS or "items_schema" in schema


UNTYPED = SchemaPlace([_ANY], {})
