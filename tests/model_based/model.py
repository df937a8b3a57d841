"""What the guarantees say must happen to ``Account``, with none of the engine's code."""

from dataclasses import dataclass

from tests.model_based.account import (
    RETRY_DELAY,
    Add,
    Arm,
    Close,
    Disarm,
    Label,
    Open,
    Pay,
    due_time,
)


@dataclass
class Letter:
    id: str
    message: object
    stored: int
    ready: int
    status: str = "waiting"
    retried: bool = False


@dataclass
class Alarm:
    due: int
    broken: bool
    version: int = 1
    failed: bool = False


class Model:
    def __init__(self, now, ordered):
        self.now, self.ordered = now, ordered
        self.labels = {}
        self.totals = {}
        self.ever_opened = set()
        self.alarms = {}
        self.letters = []
        self.seen = set()
        self.statements = []

    def snapshot(self):
        return {
            "totals": self.totals,
            "timeouts": {at: (a.due, a.version, a.failed) for at, a in self.alarms.items()},
            "failed messages": sorted(each.id for each in self.with_status("failed")),
            "failed timeouts": sorted(key for (key, _), a in self.alarms.items() if a.failed),
            "statements": sorted(self.statements),
        }

    def with_status(self, status):
        return [letter for letter in self.letters if letter.status == status]

    def store(self, message_id, message):
        """Returns whether the message is new."""
        if message_id in self.seen:
            return False
        self.seen.add(message_id)
        self.letters.append(Letter(message_id, message, self.now, self.now))
        return True

    def move(self, at, due):
        alarm = self.alarms[at]
        alarm.due, alarm.version, alarm.failed = due, alarm.version + 1, False

    def work(self):
        """Do all that may be done now, oldest first."""
        while True:
            waiting = self.with_status("waiting")
            jobs = [
                (each.stored, self._handle, each)
                for each in waiting
                if each.ready <= self.now and not self._is_held_back(each, waiting)
            ]
            jobs += [
                (alarm.due, self._fire, at)
                for at, alarm in self.alarms.items()
                if alarm.due <= self.now
                and not alarm.failed
                and not any(at[0] in self._places(w) and w.stored < alarm.due for w in waiting)
            ]
            if not jobs:
                return
            _, do, subject = min(jobs, key=lambda job: job[0])
            do(subject)

    def _places(self, letter):
        """Where it is in line: at its account, or at its label and at the account that has it."""
        message = letter.message
        if not isinstance(message, Pay):
            return {message.key}
        # One that is being retried stays in line at the account where it failed.
        is_found = self.labels.get(message.key) == message.label or letter.ready > self.now
        return {message.label, message.key} if is_found else {message.label}

    def _is_held_back(self, letter, waiting):
        older = (each for each in waiting if each.stored < letter.stored)
        return self.ordered and any(self._places(each) & self._places(letter) for each in older)

    def _release(self, cls, **fields):
        for held in self.with_status("held"):
            if isinstance(held.message, cls) and fields.items() <= vars(held.message).items():
                held.status = "waiting"

    def _fire(self, at):
        key, name = at
        if self.alarms[at].broken:
            self.alarms[at].failed = True
        else:
            del self.alarms[at]
            self.statements.append(f"{key} {name} {self.totals[key]} at {self.now // 60_000}")

    def _handle(self, letter):
        message, key = letter.message, letter.message.key
        letter.status = "done"
        if isinstance(message, Open):
            self.totals.setdefault(key, 0)
            self.ever_opened.add(key)
            self._release(Add, key=key)
        elif isinstance(message, Pay) and self.labels.get(key) != message.label:
            letter.status = "held"
        elif key not in self.totals:
            if isinstance(message, Add) and key not in self.ever_opened:
                letter.status = "held"
        elif isinstance(message, Add | Pay):
            self._add(letter, message)
        elif isinstance(message, Label):
            self.labels[key] = message.label
            self._release(Pay, label=message.label)
        elif isinstance(message, Arm):
            version = getattr(self.alarms.get((key, message.name)), "version", 0) + 1
            due = due_time(self.now, message.minutes, message.name)
            self.alarms[key, message.name] = Alarm(due, message.broken, version)
        elif isinstance(message, Disarm):
            self.alarms.pop((key, message.name), None)
        elif isinstance(message, Close):
            del self.totals[key]
            self.labels.pop(key, None)
            self.alarms = {at: alarm for at, alarm in self.alarms.items() if at[0] != key}

    def _add(self, letter, message):
        if self.now // 60_000 >= message.fails_before_minute:
            self.totals[message.key] += message.amount
            making = f" making {self.totals[message.key]}" if self.ordered else ""
            self.statements.append(f"{message.key} got {message.amount}{making}")
        elif letter.retried:
            letter.status = "failed"
        else:
            letter.status, letter.retried, letter.ready = "waiting", True, self.now + RETRY_DELAY
