"""A file of rows, turned into messages whose ids depend only on what they say."""

from __future__ import annotations

import hashlib
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from datetime import datetime, timezone
from decimal import Decimal
from typing import Any, Generic, TypeVar, get_args

from pydantic import ValidationError
from pydantic_core import to_json

from celery_sagas.admin.operations.cells import Conventions, Kind, convert, kind_of
from celery_sagas.admin.operations.rows import Row, Table, read_csv, read_json_lines
from celery_sagas.api import state
from celery_sagas.api.errors import InvalidArgument
from celery_sagas.api.message import Message
from celery_sagas.api.stored import stored_name
from celery_sagas.operations.names import simplified
from celery_sagas.operations.payloads import exactly

M = TypeVar("M", bound=Message)

# Enough to show a pattern. A file that is wrong throughout is refused without reading on.
_PROBLEMS_SHOWN = 10


@dataclass(frozen=True)
class Load(Generic[M]):
    messages: list[M]
    ids: list[str]
    notes: list[str]


class MessageReader(Generic[M]):
    """Builds messages of one type from text. `check` may refuse one with a ValueError."""

    def __init__(
        self,
        cls: type[M],
        conventions: Conventions = Conventions(),  # noqa: B008
        check: Callable[[M], object] = lambda message: None,
    ) -> None:
        self._cls = cls
        self._conventions = conventions
        self._check = check
        self._fields = cls.model_fields
        # The nested fields that were given, and that the class does not have.
        self.ignored: set[str] = set()
        self._kinds: dict[str, Kind] = {n: kind_of(f.annotation) for n, f in self._fields.items()}
        self._names = {simplified(f.alias): n for n, f in self._fields.items() if f.alias}
        self._names.update({simplified(name): name for name in self._fields})

    def from_json(self, values: Mapping[str, Any], conventions: Conventions | None = None) -> M:
        """Raises ValueError. Times are read as typed, so that none arrives without a zone."""
        named = self._by_field(values)
        times = {
            name: value.strip()
            for name, value in named.items()
            if isinstance(value, str) and self._kinds.get(name) in ("time", "date")
        }
        return self._build({**named, **self._converted(times, conventions or self._conventions)})

    def from_cells(self, cells: Mapping[str, str], conventions: Conventions | None = None) -> M:
        """Raises ValueError."""
        return self._build(self._converted(self._by_field(cells), conventions or self._conventions))

    def json_lines(self, text: str) -> Load[M]:
        return self._load(read_json_lines(text), self.from_json)

    def csv(self, text: str, columns: Mapping[str, str] | None = None) -> Load[M]:
        """`columns` maps headings to the fields that they do not resemble."""
        mapped = {simplified(head): self._field(name) for head, name in (columns or {}).items()}
        names = {s: name for s, name in self._names.items() if name not in mapped.values()}
        required = [name for name, field in self._fields.items() if field.is_required()]
        return self._load(read_csv(text, {**names, **mapped}, required), self.from_cells)

    def _field(self, name: str) -> str:
        found = name if name in self._fields else self._names.get(simplified(name))
        if found is None and self._cls.model_config.get("extra") != "allow":
            raise InvalidArgument(
                f'{self._cls.__name__} has no field "{name}". '
                f"Its fields are: {', '.join(self._fields) or 'none'}."
            )
        return found or name

    def _by_field(self, values: Mapping[str, Any]) -> dict[str, Any]:
        named = {self._field(name): value for name, value in values.items()}
        if len(named) < len(values):
            raise InvalidArgument(f"two of these name the same field: {', '.join(values)}.")
        return named

    def _converted(self, cells: Mapping[str, str], conventions: Conventions) -> dict[str, Any]:
        values = {}
        for name, cell in cells.items():
            field = self._fields.get(name)
            try:
                if cell:
                    values[name] = convert(cell, self._kinds.get(name, "other"), conventions)
                elif field and field.is_required():
                    if type(None) not in get_args(field.annotation):
                        raise InvalidArgument("it is empty, and the field has no default.")
                    values[name] = None
            except ValueError as error:
                raise InvalidArgument(f"{name}: {error}") from None
        return values

    def _build(self, values: Mapping[str, Any]) -> M:
        values = exactly(values, self._cls)
        try:
            message = self._cls.model_validate_json(to_json(values), strict=False, by_name=True)
        except ValidationError as error:
            raise InvalidArgument(describe(error)) from None
        self._check(message)
        if any(isinstance(value, dict | list) for value in values.values()):
            self.ignored.update(state.unknown_in(message, to_json(values)))
        return message

    def _load(self, table: Table, build: Callable[[Mapping[str, Any], Conventions], M]) -> Load[M]:
        cells = (
            (self._kinds.get(name, "other"), cell)
            for row in table.rows
            for name, cell in row.values.items()
            if isinstance(cell, str)
        )
        conventions = self._conventions.settled_by(cells, table.delimiter)
        messages: list[M] = []
        problems: list[str] = []
        for row in table.rows:
            try:
                if row.problem:
                    raise InvalidArgument(row.problem + ".")
                messages.append(build(row.values, conventions))
            except ValueError as error:
                problems.append(f"Line {row.line}: {error}")
            if len(problems) > _PROBLEMS_SHOWN:
                problems[-1] = "More lines have problems."
                break
        if problems:
            raise InvalidArgument("\n".join(problems))
        if not messages:
            raise InvalidArgument("The file has no rows.")
        return _with_ids(messages, table.rows, table.notes)


def describe(error: ValidationError) -> str:
    """Pydantic's complaints on one line."""
    complaints = []
    for item in error.errors(include_url=False):
        place = ".".join(map(str, item["loc"]))
        given = f", not {item['input']!r:.60}" if place and item["type"] != "missing" else ""
        complaints.append(f"{place}: {item['msg']}{given}" if place else item["msg"])
    return "; ".join(complaints) + "."


def _with_ids(messages: list[M], rows: list[Row], notes: list[str]) -> Load[M]:
    # Two equal rows may be two equal payments, so both are sent, each under its own id.
    seen: Counter[str] = Counter()
    ids, repeats = [], []
    for message, row in zip(messages, rows, strict=True):
        digest = _digest(message)
        seen[digest] += 1
        ids.append(f"file-{digest}-{seen[digest]}")
        if seen[digest] > 1:
            repeats.append(row.line)
    if repeats:
        lines = ", ".join(map(str, repeats[:_PROBLEMS_SHOWN]))
        more = ", ..." if len(repeats) > _PROBLEMS_SHOWN else ""
        notes = [*notes, f"These lines repeat an earlier one, and count as well: {lines}{more}."]
    return Load(messages, ids, notes)


def _digest(message: Message) -> str:
    # Unset fields are left out: a default such as the current time differs on every load.
    values = message.model_dump(exclude_unset=True, exclude_defaults=True)
    content = ascii((stored_name(type(message)), _canonical(values)))
    return hashlib.sha256(content.encode()).hexdigest()[:32]


def _canonical(value: Any) -> Any:
    """Equal for equal values, however a spreadsheet spelled or sorted them."""
    if isinstance(value, dict):
        return sorted((str(key), _canonical(item)) for key, item in value.items())
    if isinstance(value, set | frozenset):
        return sorted(str(_canonical(item)) for item in value)
    if isinstance(value, list | tuple):
        return [_canonical(item) for item in value]
    if isinstance(value, datetime) and value.tzinfo:
        value = value.astimezone(timezone.utc)
    return to_json(value.normalize() if isinstance(value, Decimal) else value)
