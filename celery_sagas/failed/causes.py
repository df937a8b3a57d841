"""Why a message failed: in one line, and as a kind that like failures share."""

import hashlib
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime
from functools import lru_cache
from typing import NamedTuple

from celery_sagas.operations.passwords import masked

_OF_A_TASK = re.compile(r"(The (?:task|undo) .+? failed)\. .*\n(.+)")
_NAMES = re.compile(r"(The (?:task|undo) \S+ failed: )?([\w.]+(: |$))?")
# Words with a digit or an @ differ from one message to the next, but a status code tells failures
# apart. When in doubt it is safer to split a kind than to join two.
_PARTICULAR = re.compile(
    r"(?P<code>(?:^|\b(?:HTTP|status|code|errno|error)\W{0,3})[1-5]\d\d\b|Errno \d+)"
    r"|(?<![\w.-])[\w.-]{0,100}?(?:\d|\w@)[\w.@-]*",
    re.IGNORECASE,
)
_ANY = "\N{HORIZONTAL ELLIPSIS}"


class Failure(NamedTuple):
    """An entry of the failed list, without its body. These sort by when they failed."""

    failed_at: datetime
    seq: int
    type: str
    key: str | None
    error: str


@dataclass(frozen=True)
class FailureKind:
    id: str
    """For `FailedFilter.kind`."""
    type: str
    cause: str
    """With the ids and numbers left out."""
    count: int


def cause_of(error: str) -> str:
    """The first line, which names the exception. For a called task, the task's own follows."""
    if task := _OF_A_TASK.match(error):
        return f"{task[1]}: {task[2]}"
    return error.strip().partition("\n")[0]


def kind_of(failure: Failure) -> str:
    return _id(failure.type, _general(failure))


def kinds_of(failures: Iterable[Failure]) -> list[FailureKind]:
    """The most common first."""
    counts = Counter((each.type, _general(each)) for each in failures)
    return [FailureKind(_id(*kind), *kind, count) for kind, count in counts.most_common()]


def _general(failure: Failure) -> str:
    cause = cause_of(failure.error)
    return _without_particulars(cause.replace(repr(failure.key), _ANY) if failure.key else cause)


@lru_cache(1000)
def _without_particulars(cause: str) -> str:
    text = masked(cause)
    start = names.end() if (names := _NAMES.match(text)) else 0
    return text[:start] + _PARTICULAR.sub(lambda found: found["code"] or _ANY, text[start:])


def _id(type_name: str, cause: str) -> str:
    return hashlib.sha256(ascii((type_name, cause)).encode()).hexdigest()[:12]
