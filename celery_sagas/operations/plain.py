"""Results as the JSON of the command line and the API.

A result is a dataclass. A field's metadata may hold pydantic's ``exclude`` and
``serialization_alias``, which the API's description follows too.
"""

import dataclasses
from collections.abc import Callable
from datetime import datetime
from typing import Any

from pydantic import BaseModel


def plain(value: Any, time: Callable[[datetime], object] = datetime.isoformat) -> Any:
    """Return a result as JSON data. Bytes become text, and times what ``time`` makes of them."""
    if dataclasses.is_dataclass(value):
        return {
            each.metadata.get("serialization_alias", each.name): plain(
                getattr(value, each.name), time
            )
            for each in dataclasses.fields(value)
            if not each.metadata.get("exclude")
        }
    if isinstance(value, BaseModel):
        return value.model_dump(mode="json")
    if isinstance(value, dict):
        return {name: plain(item, time) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item, time) for item in value]
    if isinstance(value, bytes):
        return as_text(value)
    return time(value) if isinstance(value, datetime) else value


def as_text(stored: bytes) -> str:
    """Stored JSON stays JSON, with half a surrogate pair escaped. Other bytes become \\xNN."""
    try:
        return stored.decode(errors="surrogatepass").encode(errors="backslashreplace").decode()
    except UnicodeDecodeError:
        return stored.decode(errors="backslashreplace")
