"""Deciding, before a broker's client parses a message, whether it safely can.

If not, a stand-in is delivered: what could be saved of the message, with the cause in a header.
"""

import tempfile
from base64 import b64decode, b64encode
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, suppress
from typing import IO, Any

from kombu.utils import json

from celery_sagas.api.ids import new_id
from celery_sagas.api.limits import MAX_DEPTH, largest_kept
from celery_sagas.broker import patches, sqs
from celery_sagas.broker.patches import Fields
from celery_sagas.broker.unreadable import PROBLEM_HEADER, SIZE_HEADER

# Holds, in base64, AMQP properties that could not be parsed.
PROPERTIES_HEADER = "celery_sagas.properties"
# A long message's end is read too: it holds a result's address, and on Redis the headers.
TAIL = 256 * 1024

_TOO_DEEP = f"they are nested more than {MAX_DEPTH} levels deep"
_DEEP_FRAME = f"Its headers or properties cannot be read: {_TOO_DEEP}."
_NOT_A_FRAME = (
    "It is not in Kombu's format: a JSON object with body, headers and properties, "
    "which hold a delivery_tag and a delivery_info with an exchange and a routing_key."
)


def largest_read(max_bytes: int) -> int:
    """An envelope holds its message as a JSON string, in which one byte can take six."""
    return largest_kept(6 * max_bytes)


def is_deeper(value: object, levels: int) -> bool:
    found = [value]
    for _ in range(levels + 1):
        containers = [each for each in found if isinstance(each, dict | list | tuple)]
        if not containers:
            return False
        found = [
            part
            for each in containers
            for part in (each.values() if isinstance(each, dict) else each)
        ]
    return True


def screen_queue(
    channel: Any,
    queue: str,
    max_bytes: int,
    is_ours: Callable[[Fields], bool] = lambda delivery: True,
    is_exempt: Callable[[Fields], bool] | None = None,
) -> None:
    """Screen the queue's messages, other than those for which ``is_exempt(headers)``."""
    driver = getattr(channel.connection, "driver_type", None)
    if driver == "redis":
        screen = _FrameScreen(channel, queue, max_bytes, is_exempt)
        patches.screen_redis_items(channel, queue, screen)
    elif driver == sqs.DRIVER:
        patches.screen_sqs_messages(
            channel, queue, _SqsScreen(channel, queue, max_bytes, is_exempt).screen
        )
    elif hasattr(channel.connection, "on_inbound_frame"):
        patches.screen_amqp_deliveries(channel, _AmqpScreen(max_bytes, is_ours, is_exempt))


class _Ends:
    """Gathers the start and the end of ``size`` bytes, and lets the middle go by."""

    def __init__(self, size: int, start: int) -> None:
        # A multiple of four, so that base64 can still be decoded across the gap.
        self.gap = max(size - start - TAIL, 0) // 4 * 4
        self._start = start
        self._seen = 0
        self._kept = bytearray()

    def add(self, chunk: bytes) -> None:
        before_gap = max(self._start - self._seen, 0)
        after_gap = max(self._start + self.gap - self._seen, 0)
        self._kept += chunk[:before_gap] + chunk[after_gap:]
        self._seen += len(chunk)

    def __bytes__(self) -> bytes:
        return bytes(self._kept)


def _too_large(size: int, max_bytes: int) -> dict[str, str]:
    problem = (
        f"It is {size} bytes, and at most {largest_read(max_bytes)} are read (see "
        "sagas_max_bytes). Store large data elsewhere and send a reference to it."
    )
    return {PROBLEM_HEADER: problem, SIZE_HEADER: str(size)}


class _AmqpScreen:
    def __init__(
        self,
        max_bytes: int,
        is_ours: Callable[[Fields], bool],
        is_exempt: Callable[[Fields], bool] | None,
    ) -> None:
        self._max_bytes = max_bytes
        self._is_ours = is_ours
        self._is_exempt = is_exempt

    def __call__(self, delivery: Fields, encoded: bytes, size: int) -> tuple[Fields, _Ends] | None:
        if not self._is_ours(delivery):
            return None
        try:
            properties = patches.decode_amqp_properties(encoded)
        except RecursionError:
            return self._without_properties(encoded, size, _TOO_DEEP)
        except Exception as error:
            return self._without_properties(encoded, size, f"{type(error).__name__}: {error}")
        headers = properties.get("application_headers") or {}
        if self._is_exempt and self._is_exempt(headers):
            return None
        if is_deeper(headers, MAX_DEPTH):
            return self._without_properties(encoded, size, _TOO_DEEP)
        if size <= largest_read(self._max_bytes):
            return None
        properties["application_headers"] = headers | _too_large(size, self._max_bytes)
        return properties, _Ends(size, largest_kept(self._max_bytes))

    def _without_properties(self, encoded: bytes, size: int, cause: str) -> tuple[Fields, _Ends]:
        headers = {
            PROBLEM_HEADER: f"Its AMQP headers or properties cannot be read: {cause}. "
            f"They are kept, in base64, in the header {PROPERTIES_HEADER}.",
            PROPERTIES_HEADER: b64encode(encoded).decode(),
            SIZE_HEADER: str(size),
        }
        return {"application_headers": headers}, _Ends(size, largest_kept(self._max_bytes))


class _FrameScreen:
    """For brokers that hold each message as one JSON object, in Kombu's format."""

    def __init__(
        self, channel: Any, queue: str, max_bytes: int, is_exempt: Callable[[Fields], bool] | None
    ) -> None:
        self._channel = channel
        self._queue = queue
        self._max_bytes = max_bytes
        self._is_exempt = is_exempt

    def __call__(self, chunks: Iterator[bytes], size: int) -> bytes:
        if size > _in_base64(largest_read(self._max_bytes)) + TAIL:
            return self._shortened(chunks, size)
        item = b"".join(chunks)
        try:
            frame = self._parsed(item)
        except RecursionError:
            return self._wrapped(item, {PROBLEM_HEADER: _DEEP_FRAME})
        if frame is None:
            return self._wrapped(item, {PROBLEM_HEADER: _NOT_A_FRAME})
        if self._passes(frame):
            return item
        # Its headers are a level down.
        if is_deeper(frame, MAX_DEPTH + 1):
            return self._wrapped(item, {PROBLEM_HEADER: _DEEP_FRAME})
        if frame["properties"]["delivery_info"]["routing_key"] == self._queue:
            return item
        return self._encoded(frame)

    def _shortened(self, chunks: Iterator[bytes], size: int) -> bytes:
        kept = largest_kept(self._max_bytes)
        ends = _Ends(size, _in_base64(kept) + TAIL)
        with ExitStack() as stack:
            # Whether it is exempt shows only at its end, so until then it waits on disk.
            spool: IO[bytes] | None = None
            if self._is_exempt:
                with suppress(OSError):
                    spool = stack.enter_context(tempfile.TemporaryFile(buffering=0))
            for chunk in chunks:
                ends.add(chunk)
                if spool and not _wrote(spool, chunk):
                    spool = None
            frame = None
            with suppress(RecursionError):
                frame = self._parsed(bytes(ends))
            if frame and spool and self._passes(frame):
                spool.seek(0)
                return spool.read()
        if not frame or len(frame.get("body") or "") < kept or is_deeper(frame, MAX_DEPTH + 1):
            return self._wrapped(bytes(ends), _too_large(size, self._max_bytes))
        is_base64 = frame["properties"].get("body_encoding") == "base64"
        size = len(frame["body"]) + ends.gap
        if is_base64:
            size = size * 3 // 4 - frame["body"][-2:].count("=")
        frame["headers"] = (frame.get("headers") or {}) | _too_large(size, self._max_bytes)
        return self._encoded(frame)

    def _passes(self, frame: Fields) -> bool:
        return bool(self._is_exempt and self._is_exempt(frame.get("headers") or {}))

    def _loaded(self, item: bytes) -> dict[str, Any]:
        frame: dict[str, Any] = json.loads(item)
        return frame

    def _parsed(self, item: bytes) -> dict[str, Any] | None:
        """The item, if Kombu can make a message of it and note that as unacknowledged."""
        try:
            frame = self._loaded(item)
            properties = frame["properties"]
            tag, delivery = properties["delivery_tag"], properties["delivery_info"]
            self._channel.decode_body(frame.get("body") or "", properties.get("body_encoding"))
            # Redis cannot take half a surrogate pair as a name.
            str(tag).encode()
            is_frame = (
                isinstance(frame.get("body") or "", str)
                and isinstance(frame.get("headers") or {}, dict)
                and type(tag) in (str, int)
                and {"exchange", "routing_key"} <= delivery.keys()
            )
        except RecursionError:
            raise
        except Exception:
            return None
        return frame if is_frame else None

    def _wrapped(self, item: bytes, headers: Mapping[str, str]) -> bytes:
        frame = {
            "body": b64encode(item).decode(),
            "content-type": "application/octet-stream",
            "content-encoding": "binary",
            "headers": headers,
            "properties": {"body_encoding": "base64", "delivery_tag": new_id()},
        }
        return self._encoded(frame)

    def _encoded(self, frame: dict[str, Any]) -> bytes:
        # The routing key is all that tells a consumer, or a requeue, which list an item was on.
        frame["properties"]["delivery_info"] = {"exchange": "", "routing_key": self._queue}
        return str(json.dumps(frame)).encode()


class _SqsScreen(_FrameScreen):
    """A message there is small, may be in base64, and needs no delivery fields."""

    def screen(self, text: str) -> str:
        item = text.encode()
        frame = None
        with suppress(RecursionError):
            frame = self._parsed(item)
        if frame is None:
            screened = self._wrapped(item, {PROBLEM_HEADER: _NOT_A_FRAME})
        elif self._passes(frame):
            return text
        elif is_deeper(frame, MAX_DEPTH + 1):
            screened = self._wrapped(item, {PROBLEM_HEADER: _DEEP_FRAME})
        else:
            screened = self._encoded(frame)
        return b64encode(screened).decode()

    def _loaded(self, item: bytes) -> dict[str, Any]:
        with suppress(ValueError):
            item = b64decode(item, validate=True)
        frame = super()._loaded(item)
        properties = frame["properties"]
        properties["delivery_tag"] = ""
        properties["delivery_info"] = {"exchange": "", "routing_key": ""} | properties.get(
            "delivery_info", {}
        )
        return frame


def _in_base64(size: int) -> int:
    return (size + 2) // 3 * 4


def _wrote(file: IO[bytes], chunk: bytes) -> bool:
    try:
        return file.write(chunk) == len(chunk)
    except OSError:
        return False
