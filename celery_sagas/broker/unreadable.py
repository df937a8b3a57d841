"""Keeping broker input that cannot be parsed."""

import hashlib
import re
from typing import Any

from celery_sagas.api import codec
from celery_sagas.api.ids import new_id
from celery_sagas.api.limits import MAX_NAME, escape, largest_kept
from celery_sagas.broker import inbox
from celery_sagas.broker.returns import COUNT_HEADER
from celery_sagas.engine.meta import MessageMeta
from celery_sagas.engine.recovery import in_ascii, summary
from celery_sagas.engine.rows import MessageRow
from celery_sagas.runtime import Runtime
from celery_sagas.store.faults import fault_of

# Says what is wrong with input that had to be wrapped before a consumer could be given it.
PROBLEM_HEADER = "celery_sagas.problem"
# The size that a body had before its middle was left out.
SIZE_HEADER = "celery_sagas.size"

_LARGEST_HEADERS = 1024 * 1024
_LONGEST_PROBLEM = 8000
# What any database takes, however it is configured.
_SAFE_BODY = 64 * 1024


def text_headers(message: Any) -> dict[str, str]:
    return {_text(name): _text(value) for name, value in (message.headers or {}).items()}


def raw_body(message: Any) -> bytes:
    body = message.body or b""
    # The AMQP client decodes a body whose content encoding names a character set.
    return body.encode("utf-8", "surrogatepass") if isinstance(body, str) else bytes(body)


def park(
    runtime: Runtime,
    type_name: str,
    problem: str,
    body: bytes,
    headers: dict[str, str],
    message_id: object = None,
    content_type: str | None = None,
) -> None:
    usable = isinstance(message_id, str) and 0 < len(escape(message_id)) <= MAX_NAME
    row_id = str(message_id) if usable else new_id()
    problem = headers.get(PROBLEM_HEADER, problem)[:_LONGEST_PROBLEM]
    most = largest_kept(runtime.settings.max_bytes)
    if len(body) > most:
        given = headers.get(SIZE_HEADER, "")
        size = given if re.fullmatch("[0-9]{1,20}", given) else len(body)
        problem += f" Only the first {most} of its {size} bytes are kept."
        body = body[:most]
    if len(codec.plain_json(headers)) > _LARGEST_HEADERS:
        problem += f" Its headers, over {_LARGEST_HEADERS} bytes, are not kept."
        headers = {}
    try:
        _park(runtime, type_name, row_id, problem, body, headers, content_type)
    except Exception as error:
        if fault_of(error) is not None:
            raise
        # If the database refuses even this, the message is not the cause, and the caller waits.
        problem += f" The database refused its id, headers or body. {summary(error):.500}"
        plain = in_ascii(problem)
        _park(runtime, type_name, new_id(), plain, body[:_SAFE_BODY], {}, None)


def _park(
    runtime: Runtime,
    type_name: str,
    row_id: str,
    problem: str,
    body: bytes,
    headers: dict[str, str],
    content_type: str | None,
) -> None:
    meta = MessageMeta(problem=problem, content_type=content_type and str(content_type)[:MAX_NAME])
    row = MessageRow(row_id, "unreadable", type_name, body, headers, meta, routed=True)
    # Not its id: a corrected request may be sent under the same one.
    lasting = sorted(each for each in headers.items() if each[0] != COUNT_HEADER)
    digest = hashlib.sha256(codec.plain_json([row_id, lasting]) + body)
    inbox.accept_unreadable(runtime, row, f"unreadable:{digest.hexdigest()}")


def _text(value: object) -> str:
    if isinstance(value, bytes):
        return value.decode("utf-8", "backslashreplace")
    return "" if value is None else str(value)
