"""Decompressing within a limit. Kombu has none, and a kilobyte can expand to a gigabyte."""

import bz2
import lzma
import zlib
from collections.abc import Callable, Mapping
from contextlib import suppress
from importlib import import_module
from typing import Any

from celery_sagas.api.errors import InvalidArgument
from celery_sagas.broker import patches

_LZMA_MEMORY = 128 * 1024 * 1024
# For a library that takes no limit: this many bytes can expand to a few tens of MiB at most.
_BROTLI_PIECE, _ZSTD_PIECE = 8, 256

# What has been expanded, and whether that is all of it.
_Expanded = tuple[bytes, bool]


def _gzip(body: bytes, most: int) -> _Expanded:
    return _at_once(zlib.decompressobj(), body, most)


def _bzip2(body: bytes, most: int) -> _Expanded:
    return _at_once(bz2.BZ2Decompressor(), body, most)


def _lzma(body: bytes, most: int) -> _Expanded:
    return _at_once(lzma.LZMADecompressor(memlimit=_LZMA_MEMORY), body, most)


def _brotli(body: bytes, most: int) -> _Expanded:
    decompressor = _library("brotli", "brotlicffi").Decompressor()
    # The method came with the limit, in version 1.2.
    if hasattr(decompressor, "can_accept_more_data"):
        data = decompressor.process(body, output_buffer_limit=most)
    else:
        data = _in_pieces(decompressor.process, body, _BROTLI_PIECE, most)
    return data, decompressor.is_finished()


def _zstd(body: bytes, most: int) -> _Expanded:
    library = _library("compression.zstd", "backports.zstd", "zstandard")
    if library.__name__ != "zstandard":
        return _at_once(library.ZstdDecompressor(), body, most)
    decompressor = library.ZstdDecompressor().decompressobj()
    return _in_pieces(decompressor.decompress, body, _ZSTD_PIECE, most), decompressor.eof


def _library(*names: str) -> Any:
    """Return the first that is installed. Which of them Kombu uses depends on its version."""
    for name in names:
        with suppress(ImportError):
            return import_module(name)
    raise InvalidArgument(f"Its compression needs one of these installed: {', '.join(names)}")


def _at_once(decompressor: Any, body: bytes, most: int) -> _Expanded:
    return decompressor.decompress(body, most), decompressor.eof


def _in_pieces(expand: Callable[[bytes], bytes], body: bytes, size: int, most: int) -> bytes:
    data = bytearray()
    for at in range(0, len(body), size):
        data += expand(body[at : at + size])
        if len(data) >= most:
            break
    del data[most:]
    return bytes(data)


# By what Kombu writes in the header, and by the other names that it reads there. Each stops once
# it has at least the given number of bytes.
DECOMPRESSORS: dict[str, Callable[[bytes, int], _Expanded]] = {
    **dict.fromkeys(("application/x-gzip", "gzip", "zlib"), _gzip),
    **dict.fromkeys(("application/x-bz2", "bzip2", "bzip"), _bzip2),
    **dict.fromkeys(("application/x-lzma", "lzma", "xz"), _lzma),
    **dict.fromkeys(("application/x-brotli", "brotli"), _brotli),
    **dict.fromkeys(("application/zstd", "zstd", "zstandard"), _zstd),
}


def decompress(body: bytes, method: object, limit: int) -> bytes:
    if str(method) not in DECOMPRESSORS:
        raise InvalidArgument(
            f"The compression {method!r:.80} is not gzip, bzip2, lzma, brotli or zstd"
        )
    data, is_whole = DECOMPRESSORS[str(method)](body, limit + 1)
    if len(data) > limit:
        raise InvalidArgument(f"It expands to more than {limit} bytes (see sagas_max_bytes)")
    if not is_whole:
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
