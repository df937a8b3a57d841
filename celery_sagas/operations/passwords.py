"""Keep the passwords in connection strings out of the errors that operators see."""

import json
import re
from contextlib import suppress
from typing import Any

from celery_sagas.api import codec

MASK = "***"
_PASSWORD = re.compile(
    r"(?P<url>://[^\s:/@]{0,255}:)\S{1,255}(?=@)"
    r"""|(?P<option>(?:password|passwd|pwd)=)(?:'[^'\n]*'|"[^"\n]*"|[^\s&;'"]+)"""
    r"""|(?P<item>(?:password|passwd|pwd)['"]: ?(?P<quote>['"]))(?:\\.|(?!(?P=quote)).)+""",
    re.IGNORECASE,
)
_TEXT = r'"(?:[^"\\]|\\.)*"'
# A TaskFailed, from its id to the last of the fields that quote the task's exception.
_KEPT_FAILURE = re.compile(
    rf'"task_id":"[^"]*","error":{_TEXT}(?:,"(?:timed_out|error_type|message)":(?:{_TEXT}|\w+))*'
)
_SECRET_HEADER = re.compile("passw|secret|authorization|cookie|api[-_]?key|token", re.IGNORECASE)


def masked(text: str) -> str:
    return _PASSWORD.sub(lambda m: f"{m['url'] or m['option'] or m['item']}{MASK}", text)


def masked_state(state: str) -> str:
    """Mask the passwords in any TaskFailed that a saga has kept. The rest stays as it is."""

    def mask(found: re.Match[str]) -> str:
        text = json.loads(found[0])
        return found[0] if masked(text) == text else json.dumps(masked(text))

    return _KEPT_FAILURE.sub(lambda failure: re.sub(_TEXT, mask, failure[0]), state)


def masked_body(type_name: str, body: bytes) -> bytes:
    """Mask the passwords in a TaskFailed's body. Any other body is its sender's data, and stays."""
    if type_name == "TaskFailed":
        with suppress(ValueError, RecursionError):
            values = codec.parse("The body", body)
            if (shown := masked_value(values)) != values:
                return codec.plain_json(shown)
    return body


def masked_value(value: Any) -> Any:
    """Mask the passwords in each text of some JSON data."""
    if isinstance(value, dict):
        return {name: masked_value(each) for name, each in value.items()}
    if isinstance(value, list):
        return [masked_value(each) for each in value]
    return masked(value) if isinstance(value, str) else value


def masked_headers(headers: dict[str, str]) -> dict[str, str]:
    return {
        name: MASK if _SECRET_HEADER.search(name) else masked(str(value))
        for name, value in headers.items()
    }
