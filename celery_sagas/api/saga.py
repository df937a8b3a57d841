"""The base class of sagas."""

from collections.abc import Sequence
from datetime import timedelta
from typing import Any, ClassVar, Literal

from celery_sagas.api.errors import DeclarationError, InvalidArgument
from celery_sagas.api.stored import Stored


class Saga(Stored):
    """Base class for a long business process that reacts to messages and timeouts.

    Its fields are its state, which is stored in the database. Its decorated methods are its
    handlers. The class takes these keywords:

    - ``key`` names the field, or the fields, that tell one instance from another.
    - ``name`` and ``aliases`` keep stored instances readable after a rename.
    - ``version`` is a number that you raise when the state changes shape. See ``upgrade_state``.
    - ``lookups`` names other fields by which an instance can be found.
    - ``ordered=False`` lets a message be handled while an older one is waiting for a retry.
    - ``journal`` and ``retention`` replace ``sagas_journal`` and ``sagas_retention`` for this saga.
    """

    __key_fields__: ClassVar[tuple[str, ...]] = ()
    # Set for a workflow with no key. Each instance's key is then the id of its start.
    __is_keyless__: ClassVar[bool] = False
    __state_version__: ClassVar[int] = 1
    __lookups__: ClassVar[tuple[str, ...]] = ()
    __ordered__: ClassVar[bool] = True
    __journal__: ClassVar[str | None] = None
    __retention__: ClassVar[float | None] = None
    # The attempts and time limit for the outcomes of its calls, if not those of the settings.
    __outcome_limits__: ClassVar[Any] = None
    # Fields that are the engine's own, and neither shown as changes nor edited.
    __unjournaled__: ClassVar[tuple[str, ...]] = ()

    def __init_subclass__(
        cls,
        *,
        key: str | Sequence[str] | None = None,
        name: str | None = None,
        aliases: Sequence[str] = (),
        version: int | None = None,
        lookups: str | Sequence[str] | None = None,
        ordered: bool | None = None,
        journal: Literal["events", "full"] | None = None,
        retention: timedelta | float | None = None,
    ) -> None:
        super().__init_subclass__(name=name, aliases=aliases)

        def check(option: str, value: object, is_valid: bool, advice: str) -> None:
            if not is_valid:
                raise DeclarationError(f"{cls.__name__} has {option}={value!r}. {advice}")

        def fields(option: str, given: str | Sequence[str]) -> tuple[str, ...]:
            names = tuple(given) if isinstance(given, tuple | list) else (given,)
            named = all(isinstance(each, str) for each in names)
            check(option, given, named, "Name a field, or give a tuple of names.")
            return tuple(map(str, names))

        if key is not None:
            cls.__key_fields__ = fields("key", key)
        if lookups is not None:
            cls.__lookups__ = fields("lookups", lookups)
        if version is not None:
            whole = type(version) is int and version >= 1
            check("version", version, whole, "Use a whole number, from 1.")
            cls.__state_version__ = version
        if ordered is not None:
            check("ordered", ordered, type(ordered) is bool, "Use True or False.")
            cls.__ordered__ = ordered
        if journal is not None:
            check("journal", journal, journal in ("events", "full"), 'Use "events" or "full".')
            cls.__journal__ = journal
        if retention is not None:
            seconds = retention.total_seconds() if isinstance(retention, timedelta) else retention
            sensible = type(seconds) in (int, float) and 0 < seconds <= 100 * 365 * 86_400
            check("retention", retention, sensible, "Give a timedelta or seconds, up to 100 years.")
            cls.__retention__ = seconds

    @classmethod
    def upgrade_state(cls, state: dict[str, Any], version: int) -> dict[str, Any]:
        """Convert the JSON state that ``version`` stored into what ``version + 1`` expects.

        Override this class method when you raise the saga's ``version``. It is called once for each
        version between the stored one and the class's own.
        """
        return state

    def __published__(self) -> dict[str, Any] | None:
        """For a workflow, the fields that its code has set. Its lookups are among those."""
        return None


def saga_class(saga: object) -> type[Saga]:
    """The class itself, or the one that holds a workflow's state."""
    cls = getattr(saga, "__saga__", saga)
    if not (isinstance(cls, type) and issubclass(cls, Saga)):
        raise InvalidArgument(f"{saga!r:.100} is neither a saga class nor a workflow.")
    return cls
