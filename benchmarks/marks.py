"""Handlers note what they did and when in append-only files: a few microseconds, no server."""

import os
import struct
import time
from functools import cache

from benchmarks.trial import current

_RECORD = struct.Struct("qd")
_KINDS = "issued", "paid", "overdue", "alert", "ordered", "begun", "step", "done", "received"


@cache
def _file(kind: str) -> int:
    return os.open(os.path.join(current().folder, kind), os.O_RDWR | os.O_APPEND | os.O_CREAT)


def mark(kind: str, number: str) -> None:
    os.write(_file(kind), _RECORD.pack(int(number), time.time()))


def count(kind: str) -> int:
    """Includes the repeats of a handler that was rolled back and ran again."""
    return os.fstat(_file(kind)).st_size // _RECORD.size


def times(kind: str) -> dict[str, float]:
    """When each number was first marked."""
    records = _RECORD.iter_unpack(os.pread(_file(kind), count(kind) * _RECORD.size, 0))
    return {str(number): at for number, at in reversed(list(records))}


def clear() -> None:
    for kind in _KINDS:
        os.ftruncate(_file(kind), 0)
