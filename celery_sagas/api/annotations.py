"""Reading from a handler's signature which messages it takes."""

import inspect
from collections.abc import Callable
from types import SimpleNamespace, UnionType
from typing import Annotated, Any, Union, get_args, get_origin, get_type_hints

from pydantic.fields import FieldInfo

from celery_sagas.api.errors import DeclarationError
from celery_sagas.api.message import Message


def message_types(
    label: str,
    function: Callable[..., object],
    *,
    method: bool,
    default: type[Message] | None = None,
) -> tuple[type[Message], ...]:
    """The classes in the annotation of the message parameter, or ``default`` if it has none."""
    check_synchronous(label, function)
    signature = inspect.signature(function)
    expected = ("self", "message", "ctx") if method else ("message", "ctx")
    try:
        signature.bind(*expected)
        parameter = list(signature.parameters.values())[len(expected) - 2]
    except (TypeError, IndexError):
        raise DeclarationError(
            f"{label} takes ({', '.join(signature.parameters)}), but a handler is called with "
            f"a message and a context. Give it the parameters ({', '.join(expected)})."
        ) from None
    return annotated_messages(label, function, parameter, default)


def annotated_messages(
    label: str,
    function: Callable[..., object],
    parameter: inspect.Parameter,
    default: type[Message] | None = None,
) -> tuple[type[Message], ...]:
    annotation = evaluated(label, function, parameter.annotation)
    if annotation in (parameter.empty, Any, object) and default is not None:
        return (default,)
    if not (members := messages_in(annotation)):
        raise DeclarationError(
            f'{label} does not say which message it takes. Annotate "{parameter.name}" with a '
            "class derived from celery_sagas.Message, or with a union of such classes."
        )
    return members


def messages_in(annotation: Any) -> tuple[type[Message], ...]:
    """Return the classes of a message or a union of messages, and none for any other type."""
    members = get_args(annotation) if get_origin(annotation) in (Union, UnionType) else [annotation]
    are_messages = all(Message in getattr(each, "__mro__", ()) for each in members)
    return tuple(members) if are_messages else ()


def constrained_type(field: FieldInfo) -> Any:
    """A model field's annotation with its constraints, for use outside the model."""
    return Annotated[(field.annotation, *field.metadata)] if field.metadata else field.annotation


def check_synchronous(label: str, function: Callable[..., object]) -> None:
    lazy = (inspect.iscoroutinefunction, inspect.isgeneratorfunction, inspect.isasyncgenfunction)
    if any(test(function) for test in lazy):
        raise DeclarationError(
            f"{label} is async or a generator, so calling it would run nothing. Make it a plain "
            "function, and move slow work to a task with ctx.call or ctx.enqueue."
        )


def evaluated(
    label: str, function: Callable[..., object], annotation: Any, *, with_constraints: bool = False
) -> Any:
    # Only this annotation is evaluated: the others may be imported for type checking alone.
    holder = SimpleNamespace(__annotations__={"message": annotation})
    try:
        namespace = getattr(inspect.unwrap(function), "__globals__", {})
        return get_type_hints(holder, namespace, include_extras=with_constraints)["message"]
    except (NameError, TypeError, AttributeError, SyntaxError) as error:
        raise DeclarationError(
            f"{label} is annotated with {annotation!r}, which cannot be resolved ({error}). "
            "Define or import the class at the top level of the function's module."
        ) from None
