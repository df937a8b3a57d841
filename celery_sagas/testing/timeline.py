"""What happened in a harness, in words."""

from datetime import datetime

from celery_sagas.api.events import Event

_LONGEST_BODY = 160
_SAGA_EVENTS = {
    "started": "started by {type}",
    **dict.fromkeys(("handled", "waiting", "duplicate", "queued", "refused"), "handled {type}"),
    "aborting": "aborted by {type}, and is undoing its calls",
    "aborted": "aborted by {type}",
    "completed": "completed by {type}",
    "late": "had ended before {type}",
    "expired": "did not get {type}, which had expired",
    "ignored": "had not started, and ignored {type}",
}
_TOLD_WITH_REASON = ("rejected", "paused", "resumed", "edited", "terminated", "erased")


class Timeline:
    def __init__(self) -> None:
        self._entries: list[tuple[datetime, str]] = []

    def add(self, at: datetime, text: str) -> None:
        self._entries.append((at, text))

    def add_event(self, event: Event) -> None:
        if event.event.startswith("limit "):
            self.add(event.at, f"{event.event}: {event.key} {event.changes or ''}".strip())
        elif what := _in_words(event):
            self.add(event.at, f"{event.saga_type} {event.key!r} {what}")

    def text(self, most: int | None = None) -> str:
        """One line for each of the last ``most`` entries, with the time wherever it changes."""
        entries = self._entries[-most:] if most else self._entries
        left_out = len(self._entries) - len(entries)
        lines = [f"({left_out} earlier lines are left out)"] if left_out else []
        previous = None
        for at, text in entries:
            lines.append(f"{'' if at == previous else _time(at):19}  {text}")
            previous = at
        return "\n".join(lines)


def _in_words(event: Event) -> str | None:
    """Return None for what the harness tells in another way, such as a failure."""
    name = event.event
    if event.rejection:
        return f"rejected a timeout change: {event.rejection}"
    if event.timeout_id:
        is_set = name in ("requested", "rescheduled")
        due = f" for {_time(event.due_at)}" if is_set and event.due_at else ""
        return f"{name} {event.type}{due}"
    if name in _TOLD_WITH_REASON or (name == "ignored" and event.saga_id):
        return " ".join(filter(None, (name, event.type, event.reason)))
    return _SAGA_EVENTS.get(name, "").format(type=event.type or "an operator") or None


def brief_body(body: bytes) -> str:
    text = body.decode(errors="replace")
    return text if len(text) <= _LONGEST_BODY else f"{text[:_LONGEST_BODY]}..."


def _time(at: datetime) -> str:
    return f"{at:%Y-%m-%d %H:%M:%S}"
