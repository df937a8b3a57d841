"""The ids that we generate."""

import itertools
import os
import time

_counter = itertools.count()


def new_id() -> str:
    """A lower-case version 7 UUID.

    These sort by creation, so indexes grow at one end, and timeouts that one process requests
    for the same instant fire in the order of the requests.
    """
    milliseconds, nanoseconds = divmod(time.time_ns(), 1_000_000)
    fraction = nanoseconds * 4096 // 1_000_000
    clock = f"{milliseconds:012x}"
    sequence = 0x8000 | next(_counter) & 0x3FFF
    return f"{clock[:8]}-{clock[8:]}-7{fraction:03x}-{sequence:04x}-{os.urandom(6).hex()}"
