"""Times, payloads and errors as a page shows them. All of it is text: templates escape it."""

import difflib
import hashlib
import json
import re
from collections.abc import Iterable
from datetime import datetime
from typing import Any

from flask import g

from celery_sagas.events.models import due_time, label
from celery_sagas.operations.bulk import describe
from celery_sagas.operations.passwords import masked
from celery_sagas.operations.payloads import indented
from celery_sagas.operations.times import format_relative, format_seconds, with_zone

_NEWLINE = re.compile(r"\r\n?|\n")
# Past these, laying out or comparing a payload would hold up the page.
_LONGEST = 100_000
_MOST_LINES = 2000


def readable(value: str | bytes) -> str:
    """Spell out whatever is not Unicode text."""
    data = value if isinstance(value, bytes) else value.encode(errors="backslashreplace")
    return data.decode(errors="backslashreplace")


def local(moment: datetime) -> datetime:
    try:
        return moment.astimezone(g.zone)
    except OverflowError:  # The last day of year 9999 is a common way to say "never".
        return moment


def clock(moment: datetime) -> str:
    """With its offset, if the viewer's zone alone would not say which instant it is."""
    shown = local(moment)
    repeated = shown.replace(fold=0).utcoffset() != shown.replace(fold=1).utcoffset()
    plain = shown.tzinfo is g.zone and not repeated
    return (shown.replace(tzinfo=None) if plain else shown).isoformat(" ", "seconds")


def typable(moment: datetime) -> str:
    """As short as it can be and still be read back as the same instant, in any zone."""
    return with_zone(clock(moment).removesuffix(" 00:00:00"), g.zone)


def fingerprint(payload: bytes | str) -> str:
    """The same for stored JSON, and for what a text box that was filled with it sends back."""
    lines = _NEWLINE.split(pretty(payload).strip())
    return hashlib.sha256("\n".join(lines).encode()).hexdigest()[:16]


def relative(moment: datetime) -> str:
    near = abs(moment - g.now).total_seconds() < 1
    return "just now" if near else format_relative(moment, g.now)


def pretty(payload: str | bytes | None) -> str:
    return indented(readable(payload or ""))


def excerpt(payload: str | bytes) -> str:
    if len(payload) <= _LONGEST:
        return pretty(payload)
    note = f"[Cut after {_LONGEST:,} of {len(payload):,} characters. The JSON API gives it whole.]"
    return f"{note}\n\n{readable(payload[:_LONGEST])}\n\n{note}"


def is_text(payload: bytes | str | None) -> bool:
    """Whether it would come back from a text box unharmed."""
    data = payload.encode(errors="surrogatepass") if isinstance(payload, str) else payload or b""
    return b"\0" not in data and readable(data).encode() == data


def difference(before: bytes | str, after: bytes | str) -> list[str]:
    """The changed lines and their neighbours, each starting with `-`, `+` or a space."""
    old, new = pretty(before).split("\n"), pretty(after).split("\n")
    if old != new and max(len(old), len(new)) > _MOST_LINES:
        return [f" Too long to compare: {len(before):,} bytes before, {len(after):,} after."]
    lines = list(difflib.unified_diff(old, new, lineterm=""))[3:]
    return [" ..." if line.startswith("@@") else line for line in lines]


def with_differences(events: Iterable[Any]) -> list[tuple[Any, list[str]]]:
    """Pair each event, oldest first, with what it did to its timeout's payload."""
    payloads: dict[str, bytes] = {}
    paired = []
    for event in events:
        lines = []
        if event.kind in ("requested", "rescheduled") and event.payload is not None:
            before = payloads.get(event.timeout_id, event.payload)
            lines = difference(before, event.payload) if before != event.payload else []
            payloads[event.timeout_id] = event.payload
        paired.append((event, lines))
    return paired


def headline(cause: str) -> str:
    """An exception's line, without the module that it is from."""
    text = masked(re.sub(r"^(\w+\.)+(?=\w+(:|$))", "", cause))
    return text if len(text) <= 250 else f"{text[:250]}\N{HORIZONTAL ELLIPSIS}"


def glimpse(payload: bytes) -> str:
    text = masked(readable(payload[:1000]).replace('","', '", "'))
    return (
        text
        if len(payload) <= 120
        else f"{text[:120]}\N{HORIZONTAL ELLIPSIS} ({len(payload):,} bytes)"
    )


def as_json(value: object) -> bytes:
    return json.dumps(value, ensure_ascii=False).encode(errors="backslashreplace")


def number(count: int, cap: int | None = None) -> str:
    return f"{count:,}+" if cap is not None and count >= cap else f"{count:,}"


def counted(count: int, plural: str) -> str:
    return f"{count:,} {plural.removesuffix('s') if count == 1 else plural}"


def bulk_detail(details: dict[str, Any]) -> str:
    return describe(details, lambda moment: f"{clock(moment)} {g.zone}")


def compact(count: int) -> str:
    for size, unit in ((1_000_000, "M"), (1000, "k")):
        if count >= size:
            return f"{count / size:.{int(count < 10 * size)}f}{unit}"
    return str(count)


FILTERS = {
    function.__name__: function
    for function in (
        bulk_detail,
        clock,
        compact,
        counted,
        due_time,
        as_json,
        excerpt,
        fingerprint,
        glimpse,
        headline,
        label,
        local,
        number,
        pretty,
        relative,
        typable,
        with_differences,
    )
} | {"seconds": format_seconds}
