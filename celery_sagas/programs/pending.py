"""The awaits that have begun and have no result yet, found by whatever an input names."""

from collections.abc import Iterator

from celery_sagas.api.message import Message
from celery_sagas.programs.strands import Pending


class Pendings:
    def __init__(self) -> None:
        self.by_number: dict[int, Pending] = {}
        self.by_id: dict[str, Pending] = {}
        self.receiving: dict[type[Message], dict[int, Pending]] = {}
        self._names: set[str] = set()
        # For each name, how many of its numbered forms are known to be in use.
        self._in_use: dict[str, int] = {}

    def __iter__(self) -> Iterator[Pending]:
        return iter(self.by_number.values())

    def add(self, pending: Pending) -> None:
        """Waits that run side by side may share a name, so their timeouts are numbered."""
        self.by_number[pending.number], given = pending, pending.wait.given
        if pending.wait.kind == "receive":
            self.receiving.setdefault(given["cls"], {})[pending.number] = pending
        if (name := given.get("name")) is not None:
            count = self._in_use.get(name, 0)
            while (numbered := f"{name[:240]} {count + 1}" if count else name) in self._names:
                count += 1
            pending.name, pending.namesakes, self._in_use[name] = numbered, count, count + 1
            self._names.add(numbered)

    def identify(self, pending: Pending, id: str | None) -> None:
        self.by_id.pop(pending.id or "", None)
        pending.id = id
        if id is not None:
            self.by_id[id] = pending

    def remove(self, pending: Pending) -> None:
        del self.by_number[pending.number]
        self.by_id.pop(pending.id or "", None)
        given = pending.wait.given
        if pending.wait.kind == "receive":
            del self.receiving[given["cls"]][pending.number]
            if not self.receiving[given["cls"]]:
                del self.receiving[given["cls"]]
        if pending.name is not None:
            self._names.remove(pending.name)
            self._in_use[given["name"]] = min(self._in_use[given["name"]], pending.namesakes)

    def receiver_of(self, message: Message) -> Pending | None:
        """The oldest ``receive`` that would take the message."""
        waiting = (each for cls, each in self.receiving.items() if isinstance(message, cls))
        oldest = [next(iter(each.values())) for each in waiting]
        return min(oldest, key=lambda each: each.number, default=None)
