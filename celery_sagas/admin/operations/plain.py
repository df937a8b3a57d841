"""Results as data that `json.dumps` takes."""

import dataclasses
from datetime import datetime
from typing import Any

from pydantic import BaseModel


def plain(value: Any) -> Any:
    """Times become ISO 8601, and bytes text."""
    if dataclasses.is_dataclass(value):
        return {f.name: plain(getattr(value, f.name)) for f in dataclasses.fields(value)}
    if isinstance(value, BaseModel):
        return value.model_dump(mode="json")
    if isinstance(value, dict):
        return {name: plain(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, bytes):
        return as_text(value)
    return value.isoformat() if isinstance(value, datetime) else value


def as_text(stored: bytes) -> str:
    """Stored JSON stays JSON, with half a surrogate pair escaped. Other bytes become \\xNN."""
    try:
        return stored.decode(errors="surrogatepass").encode(errors="backslashreplace").decode()
    except UnicodeDecodeError:
        return stored.decode(errors="backslashreplace")
