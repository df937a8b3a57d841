"""What messages and sagas share: a name that outlives the class's place in the code."""

import sys
from abc import ABCMeta
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, get_args

from pydantic import BaseModel, Secret, SecretBytes, SecretStr

from celery_sagas.api.codec import STORED_CONFIG
from celery_sagas.api.errors import DeclarationError
from celery_sagas.api.limits import MAX_NAME

if TYPE_CHECKING or sys.version_info >= (3, 11):
    _Model = BaseModel
else:

    class _NameInNamespace(ABCMeta):
        """Python 3.10's ABCMeta would take the class keyword ``name`` for its own argument."""

        def __new__(cls, title: str, bases: Any, namespace: Any, /, **keywords: Any) -> Any:
            namespace["__given_name__"] = keywords.pop("name", None)
            return super().__new__(cls, title, bases, namespace, **keywords)

    class _ModelType(type(BaseModel), _NameInNamespace):
        """Pydantic comes first, as it looks for forward references in its caller's frame."""

    class _Model(BaseModel, metaclass=_ModelType):
        pass


class Stored(_Model):
    model_config = STORED_CONFIG

    # The name that is written, then the aliases that are also read. A dunder name leaves every
    # ordinary one free for the user's fields.
    __stored_names__: ClassVar[tuple[str, ...]]

    def __init_subclass__(
        cls, *, name: str | None = None, aliases: Sequence[str] = (), **kwargs: Any
    ) -> None:
        super().__init_subclass__(**kwargs)
        name = vars(cls).get("__given_name__", name)
        former = [aliases] if isinstance(aliases, str) else aliases
        names = (cls.__name__ if name is None else name, *former)
        for each in names:
            if not (isinstance(each, str) and each.isprintable() and 0 < len(each) <= MAX_NAME):
                raise DeclarationError(
                    f"{cls.__name__} cannot be stored as {each!r}. name= and aliases= take "
                    f"strings of 1 to {MAX_NAME} printable characters."
                )
        cls.__stored_names__ = tuple(dict.fromkeys(names))

    @classmethod
    def __pydantic_init_subclass__(cls, **kwargs: Any) -> None:
        decorators = cls.__pydantic_decorators__
        if decorators.field_serializers or decorators.model_serializers:
            return
        for name, field in cls.model_fields.items():
            if field.exclude or (not field.metadata and any(_secrets(field.annotation))):
                raise DeclarationError(
                    f"{cls.__name__}.{name} is masked or left out when written as JSON, so its "
                    "value would be lost. Use a plain field, or keep a reference to the secret."
                )


def stored_name(cls: type[Stored]) -> str:
    return cls.__stored_names__[0]


def _secrets(annotation: Any) -> Iterator[bool]:
    yield getattr(annotation, "__origin__", annotation) in (Secret, SecretStr, SecretBytes)
    for argument in get_args(annotation):
        yield from _secrets(argument)
