"""A saga class, checked and indexed for the engine."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from celery_sagas.api import codec, keys, lookups
from celery_sagas.api import state as saga_state
from celery_sagas.api.annotations import message_types
from celery_sagas.api.decorators import Mark, marks
from celery_sagas.api.errors import (
    DeclarationError,
    InvalidArgument,
    NewerState,
    Unrecoverable,
    suggestion,
)
from celery_sagas.api.message import Message, TaskFailed, TaskSucceeded
from celery_sagas.api.saga import Saga
from celery_sagas.api.stored import stored_name


@dataclass(frozen=True)
class Handler:
    label: str
    function: Callable[..., object]
    mark: Mark
    find_key: keys.KeyFinder | None = None


class SagaDefinition:
    def __init__(self, cls: type[Saga]) -> None:
        self.cls = cls
        self.name = stored_name(cls)
        self.names = cls.__stored_names__
        self.version = cls.__state_version__
        self.lookups, self.ordered = cls.__lookups__, cls.__ordered__
        self.journal, self.retention = cls.__journal__, cls.__retention__
        self.handlers: dict[type[Message], Handler] = {}
        self.timeout_handlers: dict[type[Message], Handler] = {}
        self.not_found_handlers: dict[type[Message], Handler] = {}
        self._outcome_handlers: dict[tuple[str, str], tuple[Handler, type[Message]]] = {}
        self._check_fields()
        lookups.check_declared(cls)
        for name, member in _members(cls).items():
            for mark in marks(member):
                self._add(f"{cls.__name__}.{name}", member, mark)
        self._timeout_classes = {
            name: each for each in reversed(self.timeout_handlers) for name in each.__stored_names__
        }
        # The lookups that messages are sent by.
        self.sent_by = {each.mark.by for each in self.handlers.values() if each.mark.by}
        if not any(handler.mark.role == "starts" for handler in self.handlers.values()):
            raise DeclarationError(
                f"{cls.__name__} can never start: none of its methods is marked @starts. "
                "Mark the one that handles its first message."
            )

    def handler_for(self, cls: type[Message]) -> Handler | None:
        return _nearest(self.handlers, cls)

    def not_found_handler_for(self, cls: type[Message]) -> Handler | None:
        return _nearest(self.not_found_handlers, cls)

    def timeout_class(self, name: str) -> type[Message] | None:
        return self._timeout_classes.get(name)

    def check_timeout(self, message: Message) -> None:
        if type(message) not in self.timeout_handlers:
            name = type(message).__name__
            raise InvalidArgument(
                f"{self.cls.__name__} has no handler for a {name} timeout, so it could never "
                f"fire. Add a method marked @on_timeout that takes exactly {name}."
            )

    def outcome_handler(self, option: str, name: str) -> tuple[Handler, type[Message]]:
        """The method that ``on_success`` or ``on_failure`` names, and the outcome it takes."""
        if (option, name) not in self._outcome_handlers:
            self._outcome_handlers[option, name] = self._find_outcome_handler(option, name)
        return self._outcome_handlers[option, name]

    def _find_outcome_handler(self, option: str, name: str) -> tuple[Handler, type[Message]]:
        members = _members(self.cls)
        function = members.get(name)
        if not inspect.isfunction(function):
            raise InvalidArgument(
                f'{option}="{name}" names no method of {self.cls.__name__}.'
                + suggestion(name, members)
            )
        label = f"{self.cls.__name__}.{name}"
        expected: type[Message] = TaskSucceeded if option == "on_success" else TaskFailed
        for cls in message_types(label, function, method=True, default=expected):
            if issubclass(cls, expected) or issubclass(expected, cls):
                taken = cls if issubclass(cls, expected) else expected
                return Handler(label, function, Mark("handles")), taken
        raise InvalidArgument(f"{label} is used as {option}, so it must take {expected.__name__}.")

    def correlate(
        self, handler: Handler, message: Message, headers: Mapping[str, str]
    ) -> tuple[str, Saga]:
        """The key that the message is for, and a new state that holds it."""
        assert handler.find_key is not None
        try:
            saga = keys.blank(self.cls, handler.find_key(message, headers))
            return keys.key_of(saga), saga
        except Exception as error:
            fields = ", ".join(f'"{field}"' for field in self.cls.__key_fields__)
            cause = error if isinstance(error, InvalidArgument) else repr(error)
            raise Unrecoverable(
                f"{type(message).__name__} gives {handler.label} no usable key {fields}: {cause}"
            ) from error

    def blank_for(self, key: str) -> Saga:
        """Make a new state that holds a stored key."""
        fields = self.cls.__key_fields__
        values = keys.spread(keys.value_of(self.cls, key), len(fields))
        return self.cls.model_construct(**dict(zip(fields, values, strict=False)))

    def value_in(self, handler: Handler, message: Message, headers: Mapping[str, str]) -> str:
        """What the message looks its sagas up by."""
        assert handler.find_key is not None and handler.mark.by is not None
        try:
            return lookups.text_of(self.cls, handler.mark.by, handler.find_key(message, headers)[0])
        except Exception as error:
            cause = error if isinstance(error, InvalidArgument) else repr(error)
            raise Unrecoverable(
                f"{type(message).__name__} gives {handler.label} no usable "
                f'"{handler.mark.by}": {cause}'
            ) from error

    def load(self, state: bytes, version: int) -> Saga:
        if version > self.version:
            raise NewerState(
                f"{self.cls.__name__} has stored state of version {version}, but this process "
                f"runs version {self.version}. It is left for newer code."
            )
        if version < self.version:
            data = codec.parse(f"The state of {self.cls.__name__}", state)
            for step in range(version, self.version):
                data = self.cls.upgrade_state(data, step)
                if not isinstance(data, dict):
                    raise DeclarationError(
                        f"{self.cls.__name__}.upgrade_state must return the new state, a dict."
                    )
            state = codec.plain_json(data)
        return saga_state.load(self.cls, state)

    def dump(self, saga: Saga, max_bytes: int) -> bytes:
        """The state to store, with the unknown fields that ``load`` found beside it."""
        return saga_state.dump(saga, max_bytes)

    def _check_fields(self) -> None:
        name, key, fields = self.cls.__name__, self.cls.__key_fields__, self.cls.model_fields
        if not key:
            raise DeclarationError(
                f"{name} has no key. Name the field that tells its instances apart: "
                f'class {name}(Saga, key="{next(iter(fields), "id")}").'
            )
        for field in key:
            if field not in fields:
                raise DeclarationError(
                    f'{name} has the key "{field}", but no such field. Declare it, as in '
                    f'"{field}: str".{suggestion(field, fields)}'
                )
        for field, info in fields.items():
            if field not in key and info.is_required():
                raise DeclarationError(
                    f"{name}.{field} has no default, and a new saga is given only its key. "
                    "Give the field a default."
                )

    def _add(self, label: str, member: Any, mark: Mark) -> None:
        not_found = mark.role == "on_not_found"
        if isinstance(member, staticmethod) or (isinstance(member, classmethod) and not not_found):
            kind = "a class method" if not_found else "an ordinary method"
            raise DeclarationError(f"{label} is marked @{mark.role}, so it must be {kind}.")
        if mark.by is not None and (problem := lookups.why_not_declared(self.cls, mark.by)):
            raise DeclarationError(f"{label} has by={mark.by!r}, but {problem}")
        function = getattr(member, "__func__", member)
        table = {"on_timeout": self.timeout_handlers, "on_not_found": self.not_found_handlers}.get(
            mark.role, self.handlers
        )
        keyed = table is self.handlers and not mark.reply
        default = Message if not_found else None
        for cls in message_types(label, function, method=True, default=default):
            if cls in table:
                raise DeclarationError(
                    f"{table[cls].label} and {label} both take {cls.__name__}. "
                    "Merge them into one method."
                )
            finder = keys.key_finder(label, self.cls, cls, mark) if keyed else None
            table[cls] = Handler(label, function, mark, finder)


def _members(cls: type[Saga]) -> dict[str, Any]:
    bases = [base for base in reversed(cls.__mro__) if base not in Saga.__mro__]
    return {name: member for base in bases for name, member in vars(base).items()}


def _nearest(table: dict[type[Message], Handler], cls: type[Message]) -> Handler | None:
    return next((table[base] for base in cls.__mro__ if base in table), None)
