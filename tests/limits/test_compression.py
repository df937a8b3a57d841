"""Brotli and zstd, with each library that Kombu may use for them."""

import os
import sys
import tracemalloc
from types import SimpleNamespace

import pytest

from celery_sagas import InvalidArgument
from celery_sagas.broker import compression

MIB = 1024 * 1024
ZSTD = "compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd"
LIBRARIES = {
    "brotli": "application/x-brotli",
    "brotlicffi": "application/x-brotli",
    "old brotli": "application/x-brotli",
    ZSTD: "application/zstd",
    "zstandard": "application/zstd",
}


def without_output_limit(brotli):
    """The library as it was before version 1.2."""

    def make():
        new = brotli.Decompressor()
        return SimpleNamespace(process=lambda data: new.process(data), is_finished=new.is_finished)

    return SimpleNamespace(Decompressor=make, compress=brotli.compress)


@pytest.fixture(params=LIBRARIES)
def method(request, monkeypatch):
    """A method's name and its `compress`, while only one library can be imported."""
    name = request.param.removeprefix("old ")
    library = pytest.importorskip(name)
    for each in LIBRARIES:
        monkeypatch.setitem(sys.modules, each, None)
    is_old = name != request.param
    monkeypatch.setitem(sys.modules, name, without_output_limit(library) if is_old else library)
    options = {"quality": 3} if "brotli" in name else {}
    return LIBRARIES[request.param], lambda data: library.compress(data, **options)


@pytest.mark.parametrize("data", [bytes(MIB), os.urandom(100_000)], ids=["zeros", "noise"])
def test_data_is_read_whole_or_refused(method, data):
    name, compress = method
    packed = compress(data)
    assert compression.decompress(packed, name, len(data)) == data
    with pytest.raises(InvalidArgument, match="expands"):
        compression.decompress(packed, name, len(data) - 1)
    with pytest.raises(InvalidArgument, match="cut short"):
        compression.decompress(packed[:-1], name, len(data))


def test_a_bomb_is_refused_before_it_has_expanded(method):
    name, compress = method
    bomb = compress(bytes(256 * MIB))
    tracemalloc.start()
    try:
        with pytest.raises(InvalidArgument, match="expands"):
            compression.decompress(bomb, name, MIB)
        assert tracemalloc.get_traced_memory()[1] < 128 * MIB
    finally:
        tracemalloc.stop()
