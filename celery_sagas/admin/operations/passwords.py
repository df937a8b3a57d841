"""Keep the passwords in connection strings out of the errors that operators see."""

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


def masked(text: str) -> str:
    return _PASSWORD.sub(lambda m: f"{m['url'] or m['option'] or m['item']}{MASK}", text)


def masked_body(type_name: str, body: bytes) -> bytes:
    """A TaskFailed's body holds its task's error. Any other is its sender's data, and stays."""
    if type_name == "TaskFailed":
        with suppress(ValueError, TypeError, KeyError):
            values = codec.parse("The body", body)
            if (error := masked(values["error"])) != values["error"]:
                return codec.plain_json({**values, "error": error})
    return body
