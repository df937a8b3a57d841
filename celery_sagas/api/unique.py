"""The ``unique=``, ``debounce=`` and ``max_wait=`` of an enqueued task."""

from datetime import timedelta
from typing import NamedTuple

from celery_sagas.api.errors import InvalidArgument
from celery_sagas.api.limits import check_name
from celery_sagas.api.times import Delay, duration


class Unique(NamedTuple):
    key: str
    debounce: timedelta | None = None
    max_wait: timedelta | None = None

    @classmethod
    def checked(
        cls, key: str | None, debounce: Delay | None, max_wait: Delay | None
    ) -> "Unique | None":
        if max_wait is not None and debounce is None:
            raise InvalidArgument("max_wait= bounds a debounce, so it needs debounce= too.")
        if key is None:
            if debounce is not None:
                raise InvalidArgument("debounce= needs unique=, which says which calls are alike.")
            return None
        if not check_name("unique", key):
            raise InvalidArgument("unique= is empty. Give a key, or None.")
        return cls(key, _wait(debounce, "debounce"), _wait(max_wait, "max_wait"))


def _wait(given: Delay | None, name: str) -> timedelta | None:
    wait = None if given is None else duration(given, name)
    if wait is not None and wait < timedelta():
        raise InvalidArgument(f"{name}={given!r} is negative.")
    return wait
