"""Letting through what was pushed to one of our Redis lists in a format that is not Kombu's.

Kombu pops such an item and then raises, which loses it and ends the worker.
"""

from base64 import b64encode
from typing import Any

from kombu.utils import json

from celery_sagas.api.ids import new_id
from celery_sagas.broker.unreadable import PROBLEM_HEADER

_PROBLEM = (
    "It is not in Kombu's format for Redis: a JSON object with body, headers and properties, "
    "which hold a delivery_tag and a delivery_info with an exchange and a routing_key."
)


def guard(channel: Any, queue: str) -> None:
    if getattr(channel.connection, "driver_type", None) != "redis":
        return
    parse = channel.client.parse_response

    def parse_and_frame(connection: Any, command: str, **options: Any) -> Any:
        answer = parse(connection, command, **options)
        if command != "BRPOP" or not answer:
            return answer
        key, item = answer
        name = key.decode("utf-8", "replace") if isinstance(key, bytes) else key
        if name.rsplit(channel.sep, 1)[0] != queue or _is_framed(channel, item):
            return answer
        return key, _frame(item, queue)

    channel.client.parse_response = parse_and_frame


def _is_framed(channel: Any, item: bytes) -> bool:
    try:
        frame = json.loads(item)
        properties = frame["properties"]
        channel.decode_body(frame.get("body") or "", properties.get("body_encoding"))
        return (
            isinstance(frame.get("body") or "", str)
            and isinstance(frame.get("headers") or {}, dict)
            and isinstance(properties["delivery_tag"], str | int)
            and {"exchange", "routing_key"} <= properties["delivery_info"].keys()
        )
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError, RecursionError):
        return False


def _frame(item: bytes, queue: str) -> str:
    properties = {
        "body_encoding": "base64",
        "delivery_tag": new_id(),
        "delivery_info": {"exchange": "", "routing_key": queue},
    }
    frame = {
        "body": b64encode(item).decode(),
        "content-type": "application/octet-stream",
        "content-encoding": "binary",
        "headers": {PROBLEM_HEADER: _PROBLEM},
        "properties": properties,
    }
    return str(json.dumps(frame))
