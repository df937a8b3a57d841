"""The stated limits on names, ids and headers, and the checks that hold callers to them."""

import re
from collections.abc import Mapping

from celery_sagas.api.errors import InvalidArgument

MAX_NAME = 255
MAX_ENDPOINT = 100
MAX_HEADERS = 100
# In UTF-8. RabbitMQ needs all of a message's headers to fit in one frame of 128 KiB.
MAX_HEADER_TEXT = 32_768
# pydantic's JSON parser goes no deeper.
MAX_DEPTH = 200

# Databases cannot hold NUL or half a surrogate pair. U+FFFF, a non-character, escapes them.
_UNSTORABLE = re.compile("[\x00\ud800-\udfff\uffff]")
_ESCAPED = re.compile("\uffff([0-9a-f]{4})")
_SURELY_FITS = MAX_NAME // len("\uffff0000")
_ENDPOINT = re.compile(rf"[^\s,]([^,]{{0,{MAX_ENDPOINT - 2}}}[^\s,])?")


def escape(text: str) -> str:
    """Any Python string as text that every database can store."""
    if text.isascii() and "\x00" not in text:
        return text
    return _UNSTORABLE.sub(lambda found: f"\uffff{ord(found[0]):04x}", text)


def unescape(stored: str) -> str:
    if stored.isascii():
        return stored
    return _ESCAPED.sub(lambda found: chr(int(found[1], 16)), stored)


def check_name(what: str, value: object) -> str:
    """A key, id or name that fits its column."""
    if not isinstance(value, str):
        raise InvalidArgument(f"{what} must be a string, not {type(value).__name__}.")
    if len(value) > _SURELY_FITS and (len(value) > MAX_NAME or len(escape(value)) > MAX_NAME):
        raise InvalidArgument(
            f"{what} is too long: it has {len(value)} characters, and the limit is {MAX_NAME}."
        )
    return value


def check_endpoint(name: object) -> str:
    if not (isinstance(name, str) and name.isprintable() and _ENDPOINT.fullmatch(name)):
        raise InvalidArgument(
            f"{name!r:.120} cannot name an endpoint. Use 1 to {MAX_ENDPOINT} printable "
            'characters with no comma and no space at either end, such as "billing".'
        )
    return name


def check_headers(headers: object) -> dict[str, str]:
    if not isinstance(headers, Mapping):
        raise InvalidArgument(f"headers must be a dict, not {type(headers).__name__}.")
    if len(headers) > MAX_HEADERS:
        raise InvalidArgument(f"There are {len(headers)} headers; the limit is {MAX_HEADERS}.")
    for name, value in headers.items():
        if not (isinstance(name, str) and isinstance(value, str)):
            raise InvalidArgument(
                f"Header {name!r:.80} is a {type(value).__name__}. Header names and values "
                "must be strings: convert it with str()."
            )
    size = sum(len(text.encode("utf-8", "replace")) for pair in headers.items() for text in pair)
    if size > MAX_HEADER_TEXT:
        raise InvalidArgument(
            f"The headers hold {size} bytes; the limit is {MAX_HEADER_TEXT}. "
            "Put large values in the message."
        )
    return dict(headers)


def largest_kept(max_bytes: int) -> int:
    """The most that is stored of input over the limit, which a database might refuse for ever."""
    return max_bytes + 4 * 1024 * 1024


def check_size(what: str, size: int, max_bytes: int) -> None:
    if size > max_bytes:
        raise InvalidArgument(
            f"{what} is {size} bytes, over the limit of {max_bytes} (sagas_max_bytes). "
            "Store large data elsewhere and keep a reference to it."
        )
