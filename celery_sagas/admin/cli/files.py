"""Files named on the command line."""

from __future__ import annotations

import sys
from contextlib import nullcontext
from pathlib import Path

from celery_sagas.api.errors import InvalidArgument

# A whole file is checked in memory before any of it is sent.
MAX_MEGABYTES = 50


def read_text(path: Path, encoding: str = "utf-8", advice: str = "") -> str:
    """`-` is standard input."""
    limit = MAX_MEGABYTES * 1024 * 1024
    try:
        with nullcontext(sys.stdin.buffer) if path == Path("-") else path.open("rb") as file:
            content = file.read(limit + 1)
        if len(content) > limit:
            raise InvalidArgument(f"{path} is over the limit of {MAX_MEGABYTES} MB. Split it.")
        return content.decode(encoding).removeprefix("\N{BYTE ORDER MARK}")
    except OSError as error:
        raise InvalidArgument(f"Cannot read {path}: {error.strerror}.") from None
    except LookupError:
        raise InvalidArgument(f'"{encoding}" is not an encoding. Try cp1252 or utf-16.') from None
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise InvalidArgument(
            f"Line {line} of {path} is not {encoding} text. {advice}".strip()
        ) from None


def inline_or_file(argument: str | None) -> str | None:
    """The argument, or for `@name` that file's text."""
    return read_text(Path(argument[1:])) if argument and argument.startswith("@") else argument
