"""Keep the passwords in connection strings out of the errors that operators see."""

import json
import re
from contextlib import suppress

from celery_sagas.api import codec

MASK = "***"
_PASSWORD = re.compile(
    r"(?P<url>://[^\s:/@]{0,255}:)\S{1,255}(?=@)"
    r"""|(?P<option>(?:password|passwd|pwd)=)(?:'[^'\n]*'|"[^"\n]*"|[^\s&;'"]+)"""
    r"""|(?P<item>(?:password|passwd|pwd)['"]: ?(?P<quote>['"]))(?:\\.|(?!(?P=quote)).)+""",
    re.IGNORECASE,
)
_KEPT_FAILURE = re.compile(r'("task_id":"[^"]*","error":)("(?:[^"\\]|\\.)*")')


def masked(text: str) -> str:
    return _PASSWORD.sub(lambda m: f"{m['url'] or m['option'] or m['item']}{MASK}", text)


def masked_state(state: str) -> str:
    """A saga may keep the TaskFailed that it was given. The rest of its JSON stays as it is."""

    def mask(found: re.Match[str]) -> str:
        error = json.loads(found[2])
        return found[0] if masked(error) == error else found[1] + json.dumps(masked(error))

    return _KEPT_FAILURE.sub(mask, state)


def masked_body(type_name: str, body: bytes) -> bytes:
    """A TaskFailed's body holds its task's error. Any other is its sender's data, and stays."""
    if type_name == "TaskFailed":
        with suppress(ValueError, TypeError, KeyError):
            values = codec.parse("The body", body)
            if (error := masked(values["error"])) != values["error"]:
                return codec.plain_json({**values, "error": error})
    return body
