"""The ids that we generate."""

import itertools
import os
import time
from datetime import datetime, timezone

_counter = itertools.count()


def new_id() -> str:
    """A lower-case version 7 UUID.

    These sort by creation, so indexes grow at one end, and timeouts that one process requests
    for the same instant fire in the order of the requests.
    """
    milliseconds, nanoseconds = divmod(time.time_ns(), 1_000_000)
    middle = (0x7000 | nanoseconds * 4096 // 1_000_000) << 16 | 0x8000 | next(_counter) & 0x3FFF
    clock, rest = f"{milliseconds:012x}", middle.to_bytes(4, "big").hex("-", 2)
    return f"{clock[:8]}-{clock[8:]}-{rest}-{os.urandom(6).hex()}"


def time_of(id: str) -> datetime:
    """When one of our ids was made, by the clock of the process that made it."""
    return datetime.fromtimestamp(int(id[:13].replace("-", ""), 16) / 1000, timezone.utc)
