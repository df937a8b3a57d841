"""The base class of sagas."""

from collections.abc import Sequence
from typing import Any, ClassVar

from celery_sagas.api.errors import DeclarationError
from celery_sagas.api.stored import Stored


class Saga(Stored):
    """A long business process. Its fields are its state and its methods are its handlers.

    Class keywords: ``key``, the field or fields that tell instances apart; ``name`` and
    ``aliases``, for renaming; ``version``, raised when the state changes shape.
    """

    __key_fields__: ClassVar[tuple[str, ...]] = ()
    __state_version__: ClassVar[int] = 1

    def __init_subclass__(
        cls,
        *,
        key: str | Sequence[str] | None = None,
        name: str | None = None,
        aliases: Sequence[str] = (),
        version: int | None = None,
    ) -> None:
        super().__init_subclass__(name=name, aliases=aliases)
        if key is not None:
            fields = tuple(key) if isinstance(key, tuple | list) else (key,)
            if not all(isinstance(field, str) for field in fields):
                raise DeclarationError(
                    f"{cls.__name__} has key={key!r}. Name a field, or give a tuple of names."
                )
            cls.__key_fields__ = tuple(map(str, fields))
        if version is not None:
            if type(version) is not int or version < 1:
                raise DeclarationError(
                    f"{cls.__name__} has version={version!r}. Use a whole number, from 1."
                )
            cls.__state_version__ = version

    @classmethod
    def upgrade_state(cls, state: dict[str, Any], version: int) -> dict[str, Any]:
        """Turn the JSON state that ``version`` stored into what ``version + 1`` expects.

        It is called once for each step up to the class's own version.
        """
        return state
