"""A workflow's plain arguments, which are checked and stored as the fields of a message."""

import inspect
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from pydantic import ConfigDict, PydanticUserError, ValidationError, create_model

from celery_sagas.api.annotations import evaluated
from celery_sagas.api.errors import DeclarationError, InvalidArgument, problems, suggestion
from celery_sagas.api.message import Message


class Arguments(Message):
    # A stored argument that the code has renamed must not give way to the new name's default.
    model_config = ConfigDict(extra="forbid", protected_namespaces=())


@contextmanager
def any_field_names() -> Iterator[None]:
    """Let a model's fields be named like its methods, as an argument "schema" or "json" is."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Field name .* shadows")
        yield


class Parameters:
    """The parameters that follow ``flow``. ``names`` are those that their message is stored as."""

    def __init__(self, function: Callable[..., object], names: Sequence[str]) -> None:
        self._label = label = function.__name__
        parameters = list(inspect.signature(function).parameters.values())[1:]
        self._signature = inspect.Signature(parameters)
        fields: dict[str, Any] = {each.name: _field(function, each) for each in parameters}
        try:
            with any_field_names():
                self.cls: type[Arguments] = create_model(
                    label,
                    __base__=Arguments,
                    __module__=function.__module__,
                    __cls_kwargs__={"name": names[0], "aliases": names[1:]},
                    **fields,
                )
        except PydanticUserError as error:
            raise DeclarationError(
                f"{label} has an argument that cannot be stored as JSON. Pass an id in place of "
                f"an object. {str(error).partition('. ')[0]}."
            ) from None

    def message(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Arguments:
        """Check the arguments of a call, and return them as a message."""
        known = self._signature.parameters
        if unknown := [name for name in kwargs if name not in known]:
            hint = suggestion(str(unknown[0]), known)
            raise InvalidArgument(f'{self._label} has no argument "{unknown[0]!s:.100}".{hint}')
        try:
            given = self._signature.bind(*args, **kwargs).arguments
        except TypeError as error:
            raise InvalidArgument(f"{self._label}({', '.join(known)}): {error}.") from None
        return self._with_values(given)

    def taken_over(self, other: Message) -> Arguments:
        """Check another version's arguments. One that this version lacks must have its default."""
        theirs, ours = type(other).model_fields, self._signature.parameters
        return self._with_values({k: v for k, v in other if k in ours or v != theirs[k].default})

    def _with_values(self, values: Mapping[str, Any]) -> Arguments:
        try:
            return self.cls.model_validate(values)
        except ValidationError as error:
            raise InvalidArgument(f"{self._label} has a bad argument: {problems(error)}.") from None

    def bound(self, message: Message) -> inspect.BoundArguments:
        return inspect.BoundArguments(self._signature, dict(message))


def _field(function: Callable[..., object], parameter: inspect.Parameter) -> tuple[Any, Any]:
    label, name = function.__name__, parameter.name
    if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
        raise DeclarationError(f"{label} takes {parameter}. Take a list or a dict instead.")
    if name.startswith("_") or name == "model_config":
        raise DeclarationError(f'{label} cannot have an argument named "{name}". Rename it.')
    if parameter.annotation is parameter.empty:
        raise DeclarationError(
            f'{label} does not say what "{name}" is. Annotate it with its type, as in '
            f'"{name}: int", or with a class derived from celery_sagas.Message.'
        )
    default = ... if parameter.default is parameter.empty else parameter.default
    return evaluated(label, function, parameter.annotation, with_constraints=True), default
