"""Standing in for the methods of a driver's connection while a handler can reach it."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any


@contextmanager
def replacing(driver: Any, methods: Mapping[str, Callable[..., Any]]) -> Iterator[None]:
    """Give the connection these methods inside the block. psycopg2's, written in C, takes none."""
    own = getattr(driver, "__dict__", {})
    theirs = {name: own[name] for name in methods if name in own}
    own.update(methods)
    try:
        yield
    finally:
        for name in methods:
            del own[name]
        own.update(theirs)
