"""An endpoint's sagas, handlers and middleware, looked up by stored name."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

from celery_sagas.api.annotations import check_synchronous, message_types
from celery_sagas.api.context import Context
from celery_sagas.api.decorators import HandlerLimits
from celery_sagas.api.definition import Handler, SagaDefinition
from celery_sagas.api.errors import DeclarationError, subclasses
from celery_sagas.api.message import Message
from celery_sagas.api.saga import Saga
from celery_sagas.api.workflow import WorkflowState, state_class

PlainHandler = Callable[[Any, Context], None]
Middleware = Callable[[Message, Context, Callable[[], None]], None]


@dataclass(frozen=True, eq=False)
class Receivers:
    """Everything that takes one class of message, in the order of registration."""

    sagas: tuple[tuple[SagaDefinition, Handler], ...]
    plain: tuple[PlainHandler, ...]

    def __bool__(self) -> bool:
        return bool(self.sagas or self.plain)


class Registry:
    def __init__(self) -> None:
        self.sagas: list[SagaDefinition] = []
        self.handlers: dict[PlainHandler, tuple[type[Message], ...]] = {}
        self.limits: dict[PlainHandler, HandlerLimits] = {}
        self.middleware: list[Middleware] = []
        # Called with the headers of everything that is sent or requested, to add to them.
        self.header_stamps: list[Callable[[dict[str, str]], None]] = []
        # Entered with the headers of each outbox row, around its publishing.
        self.publish_scopes: list[Callable[[Mapping[str, str]], AbstractContextManager[None]]] = []
        self._sagas_by_name: dict[str, SagaDefinition] = {}
        self._declared: dict[str, type[Message]] = {}
        self._derived: dict[str, type[Message]] = {}
        self._receivers: dict[type[Message], Receivers] = {}

    def add_saga(self, saga: object) -> None:
        cls = getattr(saga, "__saga__", saga)
        if not (isinstance(cls, type) and issubclass(cls, Saga)):
            raise DeclarationError(
                f"{cls!r} is not a saga class. Derive it from celery_sagas.Saga, or register "
                "a plain function with @sagas.handler."
            )
        if any(known.cls is cls for known in self.sagas):
            return
        earlier = self._sagas_by_name.get(cls.__stored_names__[0])
        if earlier and issubclass(cls, WorkflowState) and issubclass(earlier.cls, WorkflowState):
            versions = cls.__workflows__ | earlier.cls.__workflows__
            if any(versions[number] is not each for number, each in cls.__workflows__.items()):
                raise _clash(earlier.name, earlier.cls, cls, other="version=")
            cls = state_class(list(versions.values()))
        else:
            earlier = None
        definition = SagaDefinition(cls)
        for name in definition.names:
            if self._sagas_by_name.get(name, earlier) is not earlier:
                raise _clash(name, self._sagas_by_name[name].cls, cls)
        self._declare([*definition.handlers, *definition.timeout_handlers])
        place = self.sagas.index(earlier) if earlier else len(self.sagas)
        self.sagas[place : place + 1] = [definition]
        self._sagas_by_name.update(dict.fromkeys(definition.names, definition))

    def add_handler(self, function: PlainHandler, limits: HandlerLimits | None = None) -> None:
        types = message_types(getattr(function, "__name__", repr(function)), function, method=False)
        self._declare(types)
        self.handlers[function] = types
        self.limits[function] = limits or HandlerLimits()

    def add_middleware(self, function: Middleware) -> None:
        check_synchronous(getattr(function, "__name__", repr(function)), function)
        if function not in self.middleware:
            self.middleware.append(function)

    def absorb(self, other: Registry) -> None:
        for saga in other.sagas:
            self.add_saga(saga.cls)
        for function in other.handlers:
            self.add_handler(function, other.limits[function])
        for middleware in other.middleware:
            self.add_middleware(middleware)

    def saga(self, name: str) -> SagaDefinition | None:
        return self._sagas_by_name.get(name)

    @property
    def workflows(self) -> list[SagaDefinition]:
        return [saga for saga in self.sagas if issubclass(saga.cls, WorkflowState)]

    def has(self, cls: type[Saga]) -> bool:
        """Return whether this very saga class, or version of a workflow, is registered."""
        found: Any = getattr(self.saga(cls.__stored_names__[0]), "cls", None)
        if not issubclass(cls, WorkflowState):
            return found is cls
        return cls.__workflow__ in getattr(found, "__workflows__", {}).values()

    def saga_names(self, name: str) -> tuple[str, ...]:
        """Every name under which instances of that saga may be stored."""
        definition = self.saga(name)
        return definition.names if definition else (name,)

    def message_class(self, name: str) -> type[Message] | None:
        """The class stored under a name. Only classes that are already imported are searched."""
        known = self._declared.get(name) or self._derived.get(name)
        if known is not None:
            return known
        found = {
            (cls.__module__, cls.__qualname__): cls
            for base in self._declared.values()
            for cls in subclasses(base)
            if name in cls.__stored_names__
        }
        if len(found) > 1:
            raise _clash(name, *list(found.values())[:2])
        self._derived.update((name, cls) for cls in found.values())
        return self._derived.get(name)

    def receivers(self, cls: type[Message]) -> Receivers:
        found = self._receivers.get(cls)
        if found is None:
            pairs = ((saga, saga.handler_for(cls)) for saga in self.sagas)
            found = self._receivers[cls] = Receivers(
                tuple((saga, each) for saga, each in pairs if each and not each.mark.reply),
                tuple(each for each, types in self.handlers.items() if issubclass(cls, types)),
            )
        return found

    def why_no_child(self, cls: type[Message]) -> str | None:
        """Why a call of this message could not start a child saga here."""
        found = [
            saga.name for saga, each in self.receivers(cls).sagas if each.mark.role == "starts"
        ]
        if len(found) > 1:
            return f"{cls.__name__} starts {' and '.join(found)}, but a call can have one child."
        return (
            None
            if found
            else (
                f"{cls.__name__} starts no saga, so a call of it would have no outcome. "
                "Register the saga that it starts, route it with sagas_routes, or use ctx.send."
            )
        )

    def _declare(self, classes: Iterable[type[Message]]) -> None:
        declared = dict(self._declared)
        for cls in classes:
            for name in cls.__stored_names__:
                if declared.setdefault(name, cls) is not cls:
                    raise _clash(name, declared[name], cls)
        self._declared = declared
        self._receivers.clear()


def _clash(name: str, first: type, second: type, *, other: str = "") -> DeclarationError:
    return DeclarationError(
        f"{first.__module__}.{first.__qualname__} and {second.__module__}.{second.__qualname__} "
        f'would both be stored as "{name}". Give one of them the keyword name="..."'
        + (f", or another {other}." if other else ".")
    )
