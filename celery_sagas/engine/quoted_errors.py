"""Keeping errors' texts, which may hold personal data, out of the reasons that a journal stores."""

import re
from collections.abc import Iterable, Iterator

from celery_sagas.api.flow import CallFailed

# A reason that has this many of an error's first words is taken to quote it.
_WORDS = 3


def without_quotes(reason: str, errors: Iterable[BaseException]) -> str:
    """Cut the reason where it begins to quote one of the errors, and name that error's class."""
    quotes = [(at, name) for text, name in map(_parts, errors) if (at := _find(text, reason)) >= 0]
    if not quotes:
        return reason
    start, name = min(quotes)
    own = reason[:start].rstrip(" :'\"([{")
    return own if name in own else ": ".join(filter(None, (own, name)))


def errors_behind(error: BaseException) -> Iterator[BaseException]:
    """Yield the errors that this one was raised from or while handling, and theirs in turn."""
    seen, waiting = {id(error)}, [error]
    while waiting:
        last = waiting.pop()
        for each in (last.__cause__, last.__context__, *getattr(last, "exceptions", ())):
            if isinstance(each, BaseException) and id(each) not in seen:
                seen.add(id(each))
                waiting.append(each)
                yield each


def _parts(error: BaseException) -> tuple[str, str]:
    """Return the error's text, and the name of its class."""
    if isinstance(error, CallFailed):
        return "" if error.timed_out else error.message, error.error_type or ""
    return str(error), type(error).__name__


def _find(text: str, reason: str) -> int:
    words = re.findall(r"\w+", text.strip().partition("\n")[0])[:_WORDS]
    found = re.search(r"\b" + r"\W+".join(words) + r"\b", reason) if words else None
    return found.start() if found else -1
