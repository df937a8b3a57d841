"""What can be checked of an edited payload without the endpoint's classes."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from celery_sagas.api.errors import InvalidArgument, suggestion
from celery_sagas.operations.payloads import parse_json

# The endpoints' own default. Theirs has the last word.
MAX_PAYLOAD_BYTES = 1024 * 1024


def checked(text: str, content_type: str, like: bytes | None) -> bytes:
    """The payload's bytes. With `like`, it may have no field that that payload lacks."""
    data = text.encode(errors="backslashreplace")
    if not 0 < len(data) <= MAX_PAYLOAD_BYTES:
        raise InvalidArgument(
            f"The payload has {len(data):,} bytes. Give 1 to {MAX_PAYLOAD_BYTES:,}."
        )
    if "json" not in content_type.lower():
        return data
    try:
        document = parse_json(data.decode("utf-8-sig"))
    except ValueError as error:
        raise InvalidArgument(f"Cannot read the payload: {error}.") from None
    if not isinstance(document, dict):
        raise InvalidArgument('The payload must be a JSON object, such as {"field": 1}.')
    unknown = None
    # Nothing can be learnt from a stored payload that is itself unreadable.
    with suppress(ValueError, RecursionError):
        unknown = like and next(_new_fields(document, parse_json(like.decode()), ""), None)
    if unknown:
        raise InvalidArgument(
            f"{unknown} The endpoint ignores a field that its class lacks. "
            'If the class has this one, tick "Allow new fields".'
        )
    return data


def _new_fields(value: Any, example: Any, path: str) -> Iterator[str]:
    """`example` is the old value in the same place. A list's first item stands for them all."""
    if isinstance(value, list) and isinstance(example, list) and example:
        for item in value:
            yield from _new_fields(item, example[0], path)
    elif isinstance(value, dict) and isinstance(example, dict):
        for name, item in value.items():
            if name in example:
                yield from _new_fields(item, example[name], f"{path}{name}.")
            else:
                yield f'The payload had no field "{path}{name}".{suggestion(name, example)}'
