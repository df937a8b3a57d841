"""What happened in a harness, in words."""

from datetime import datetime

from celery_sagas.api.history import Change

_LONGEST_BODY = 160
_SAGA_EVENTS = {
    "started": "started by {type}",
    "handled": "handled {type}",
    "aborted": "aborted by {type}",
    "completed": "completed by {type}",
    "late": "had ended before {type}",
    "expired": "did not get {type}, which had expired",
    "ignored": "had not started, and ignored {type}",
}


class Timeline:
    def __init__(self) -> None:
        self._entries: list[tuple[datetime, str]] = []

    def add(self, at: datetime, text: str) -> None:
        self._entries.append((at, text))

    def add_change(self, change: Change) -> None:
        if change.event in _SAGA_EVENTS:
            what = _SAGA_EVENTS[change.event].format(type=change.type or "an operator")
        elif change.event == "rejected":
            what = f"rejected a timeout change: {change.rejection}"
        elif change.event in ("requested", "rescheduled") and change.due_at:
            what = f"{change.event} {change.type} for {_time(change.due_at)}"
        else:
            what = f"{change.event} {change.type}"
        self.add(change.at, f"{change.saga_type} {change.key!r} {what}")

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


def brief_body(body: bytes) -> str:
    text = body.decode(errors="replace")
    return text if len(text) <= _LONGEST_BODY else f"{text[:_LONGEST_BODY]}..."


def _time(at: datetime) -> str:
    return f"{at:%Y-%m-%d %H:%M:%S}"
