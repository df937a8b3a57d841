"""Decompressing within a limit. Kombu has none, and a kilobyte can expand to a gigabyte."""

import bz2
import lzma
import zlib
from collections.abc import Callable, Mapping
from typing import Any

from celery_sagas.api.errors import InvalidArgument
from celery_sagas.broker import patches

_LZMA_MEMORY = 128 * 1024 * 1024

# By what Kombu writes in the header, and by the other names that it reads there.
DECOMPRESSORS: dict[str, Callable[[], Any]] = {
    **dict.fromkeys(("application/x-gzip", "gzip", "zlib"), zlib.decompressobj),
    **dict.fromkeys(("application/x-bz2", "bzip2", "bzip"), bz2.BZ2Decompressor),
    **dict.fromkeys(
        ("application/x-lzma", "lzma", "xz"), lambda: lzma.LZMADecompressor(memlimit=_LZMA_MEMORY)
    ),
}


def decompress(body: bytes, method: object, limit: int) -> bytes:
    if str(method) not in DECOMPRESSORS:
        raise InvalidArgument(f"The compression {method!r:.80} is not gzip, bzip2 or lzma")
    decompressor = DECOMPRESSORS[str(method)]()
    data: bytes = decompressor.decompress(body, limit + 1)
    if len(data) > limit:
        raise InvalidArgument(f"It expands to more than {limit} bytes (see sagas_max_bytes)")
    if not decompressor.eof:
        raise InvalidArgument("The compressed data is cut short")
    return data


def limit_channel(
    channel: Any,
    limit: int,
    applies: Callable[[Mapping[str, Any], Mapping[str, Any]], bool] = lambda *_: True,
) -> None:
    """Hold a channel's messages to the limit, where ``applies(headers, delivery_info)``."""
    patches.replace_decompression(
        channel, applies, lambda body, method: decompress(body, method, limit)
    )
