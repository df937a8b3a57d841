"""Column types that behave alike on PostgreSQL, MySQL, MariaDB and SQLite."""

import json
from datetime import datetime
from typing import Any

import sqlalchemy as sa
from sqlalchemy.dialects import mysql, postgresql
from sqlalchemy.engine import Dialect
from sqlalchemy.types import TypeDecorator, TypeEngine, UserDefinedType

from celery_sagas.api.limits import escape, unescape
from celery_sagas.api.times import UTC
from celery_sagas.engine.meta import Meta

MYSQL = ("mysql", "mariadb")

# SQLite generates values only for a column of exactly INTEGER.
Serial = sa.BigInteger().with_variant(sa.Integer(), "sqlite")


class _MySqlBytes(TypeDecorator[bytes]):
    impl = mysql.LONGBLOB
    cache_ok = True

    def load_dialect_impl(self, dialect: Dialect) -> TypeEngine[Any]:
        return _SentAsHex() if dialect.driver == "aiomysql" else mysql.LONGBLOB()


class _SentAsHex(mysql.LONGBLOB):
    """Beside PyMySQL 1.2.3 or later, aiomysql 0.3 fails on any parameter that is bytes."""

    def bind_processor(self, dialect: Dialect) -> Any:
        return lambda value: None if value is None else value.hex()

    def bind_expression(self, bindvalue: Any) -> Any:
        return sa.func.unhex(bindvalue)


Bytes = sa.LargeBinary().with_variant(_MySqlBytes(), *MYSQL)


class Token(TypeDecorator[str]):
    """Short text of our own making, such as an id or a status, compared byte for byte."""

    impl = sa.String
    cache_ok = True

    def __init__(self, length: int = 36) -> None:
        super().__init__(length)
        self.length = length

    def load_dialect_impl(self, dialect: Dialect) -> TypeEngine[Any]:
        if dialect.name in MYSQL:
            # The usual "_bin" collations ignore trailing spaces.
            maria = getattr(dialect, "is_mariadb", False)
            collation = "utf8mb4_nopad_bin" if maria else "utf8mb4_0900_bin"
            return mysql.VARCHAR(self.length, charset="utf8mb4", collation=collation)
        if dialect.name == "postgresql":
            return _CollatedInDdl(self.length)
        return sa.String(self.length)


class Name(Token):
    """A user's key, id or name: any Python string, compared byte for byte."""

    cache_ok = True

    def __init__(self, length: int = 255) -> None:
        super().__init__(length)

    def process_bind_param(self, value: str | None, dialect: Dialect) -> str | None:
        return value and escape(value)

    def process_result_value(self, value: str | None, dialect: Dialect) -> str | None:
        return value and unescape(value)


class LongText(TypeDecorator[str]):
    """Any Python string, of any length."""

    impl = sa.Text().with_variant(mysql.LONGTEXT(charset="utf8mb4"), *MYSQL)
    cache_ok = True

    def process_bind_param(self, value: str | None, dialect: Dialect) -> str | None:
        return value and escape(value)

    def process_result_value(self, value: str | None, dialect: Dialect) -> str | None:
        return value and unescape(value)


def json_text(value: dict[str, Any] | None) -> str:
    return escape(json.dumps(value, ensure_ascii=False)) if value else "{}"


class JsonObject(TypeDecorator[dict[str, Any]]):
    """A dict kept as text, since JSON columns refuse NUL and reorder keys."""

    impl = sa.Text().with_variant(mysql.LONGTEXT(charset="utf8mb4"), *MYSQL)
    cache_ok = True

    def process_bind_param(self, value: dict[str, Any] | None, dialect: Dialect) -> str:
        return json_text(value)

    def process_result_value(self, value: str | None, dialect: Dialect) -> dict[str, Any]:
        return {} if value is None or value == "{}" else dict(json.loads(unescape(value)))


class OptionalJson(JsonObject):
    """A dict, or NULL."""

    cache_ok = True

    def process_bind_param(self, value: Any, dialect: Dialect) -> Any:
        return None if value is None else json_text(value)

    def process_result_value(self, value: str | None, dialect: Dialect) -> Any:
        return None if value is None else super().process_result_value(value, dialect)


class MetaJson(JsonObject):
    """One of the values in ``engine.meta``."""

    cache_ok = True

    def __init__(self, holds: type[Meta]) -> None:
        super().__init__()
        self.holds, self._empty = holds, holds()

    def process_bind_param(self, value: Any, dialect: Dialect) -> str:
        return "{}" if value is None or value == self._empty else json_text(value.dump())

    def process_result_value(self, value: str | None, dialect: Dialect) -> Any:
        stored = super().process_result_value(value, dialect)
        return self.holds.load(stored) if stored else self._empty


class AsciiJson(JsonObject):
    """For what must be stored whatever the connection's character set."""

    cache_ok = True

    def process_bind_param(self, value: dict[str, Any] | None, dialect: Dialect) -> str:
        return json.dumps(value or {})

    def process_result_value(self, value: str | None, dialect: Dialect) -> dict[str, Any]:
        return dict(json.loads(value or "{}"))


class UtcTime(TypeDecorator[datetime]):
    """An instant, stored as UTC with no zone, so that no connection setting can shift it."""

    impl = sa.DateTime
    cache_ok = True

    def load_dialect_impl(self, dialect: Dialect) -> TypeEngine[Any]:
        if dialect.name in MYSQL:
            return mysql.DATETIME(fsp=6)
        return _SqliteTime() if dialect.name == "sqlite" else postgresql.TIMESTAMP()

    def process_bind_param(self, value: datetime | None, dialect: Dialect) -> Any:
        if value is None:
            return None
        naive = value.astimezone(UTC).replace(tzinfo=None)
        return naive.isoformat(" ", "microseconds") if dialect.name == "sqlite" else naive

    def process_result_value(self, value: Any, dialect: Dialect) -> datetime | None:
        # SQLite gives text, unless Django's converters have already parsed it.
        naive = datetime.fromisoformat(value) if isinstance(value, str) else value
        return None if naive is None else datetime.combine(naive, naive.time(), UTC)


class _SqliteTime(UserDefinedType[Any]):
    cache_ok = True

    def get_col_spec(self, **kwargs: Any) -> str:
        return "DATETIME"


class _CollatedInDdl(UserDefinedType[str]):
    """PostgreSQL text that sorts bytewise, with no cast added to its parameters."""

    cache_ok = True

    def __init__(self, length: int) -> None:
        self.length = length

    def get_col_spec(self, **kwargs: Any) -> str:
        return f'VARCHAR({self.length}) COLLATE "C"'
