"""Random scripts, and playing one to the model and to real systems side by side."""

import pytest
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st

from celery_sagas import ChangeRejected
from tests.model_based.account import (
    NAMES,
    Add,
    Arm,
    Close,
    Disarm,
    Label,
    Open,
    Pay,
    due_time,
    instant,
)
from tests.model_based.model import Model
from tests.model_based.systems import KEYS, START

SEEDED = settings(
    derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)

# Milliseconds from half past, at which a worker polls: after timeouts fall due, after retries do,
# and then often enough for timeouts that were waiting behind a retry.
_POLLS = (30_500, 46_000, 49_000, 52_000, 55_000, 60_000)
_OPENING = [("open", ("x",)), ("label", ("x1",))]


def scripts(*, lose_wake_ups):
    key, name = st.sampled_from([KEYS[0], *KEYS]), st.sampled_from(NAMES)
    minutes, index = st.integers(1, 3), st.integers(0, 5)
    seldom = st.sampled_from([False, False, False, True])
    lost = seldom if lose_wake_ups else st.just(False)
    label = st.tuples(key, st.sampled_from("1112")).map("".join)
    amount, failing = st.integers(1, 9), st.sampled_from([0, 0, 1, 2, 4])
    kinds = {
        "open": (2, st.tuples(key)),
        "add": (4, st.tuples(key, amount, failing, lost)),
        "label": (2, st.tuples(label)),
        "pay": (4, st.tuples(label, amount, failing, lost)),
        "arm": (5, st.tuples(key, name, minutes, seldom, lost)),
        "disarm": (1, st.tuples(key, name, lost)),
        "close": (1, st.tuples(key, lost)),
        "duplicate": (2, st.tuples(index)),
        "change": (3, st.tuples(index, st.sampled_from([None, 0, 1, 2]), seldom)),
        "resolve": (2, st.tuples(index, st.booleans())),
        "outage": (1, st.tuples(minutes)),
        "wait": (5, st.tuples(st.integers(1, 2))),
    }
    weighted = st.sampled_from([kind for kind, (n, _) in kinds.items() for _ in range(n)])
    step = weighted.flatmap(lambda kind: st.tuples(st.just(kind), kinds[kind][1]))
    return st.lists(step, min_size=15, max_size=30)


class Player:
    """Each method is one kind of step. The model says which steps make sense."""

    def __init__(self, *systems):
        self.systems, self.model = systems, Model(START, systems[0].ordered)
        self.sent, self.down_until = [], 0

    def play(self, script, after_each=lambda: None):
        for kind, arguments in [*_OPENING, *script, ("wait", (4,))]:
            # No two steps share an instant, so that each has one right result.
            self._step_to(self.model.now + 1, poll=False)
            getattr(self, kind)(*arguments)
            after_each()

    def open(self, key):
        # In a backlog, no order is promised between released messages and later ones.
        if not self._is_down():
            self._send(Open(key=key))

    def add(self, key, amount, failing_minutes, lost):
        minute = self.model.now // 60_000 + failing_minutes
        self._send(Add(key=key, amount=amount, fails_before_minute=minute), lost)

    def label(self, label):
        # Like opening, it releases messages.
        if not self._is_down():
            self._send(Label(key=label[0], label=label))

    def pay(self, label, amount, failing_minutes, lost):
        minute = self.model.now // 60_000 + failing_minutes
        self._send(Pay(label=label, amount=amount, fails_before_minute=minute), lost)

    def arm(self, key, name, minutes, broken, lost):
        self._send(Arm(key=key, name=name, minutes=minutes, broken=broken), lost)

    def disarm(self, key, name, lost):
        self._send(Disarm(key=key, name=name), lost)

    def close(self, key, lost):
        self._send(Close(key=key), lost)

    def duplicate(self, index):
        position = -1 - index % len(self.sent)
        self._send(self.sent[position], message_id=f"m{len(self.sent) + position}")

    def change(self, index, minutes, stale):
        """An operator cancels (None), triggers (0) or moves a timeout."""
        model = self.model
        if not model.alarms:
            return
        at = key, name = sorted(model.alarms)[index % len(model.alarms)]
        due = due_time(model.now, minutes, name) if minutes else model.now
        version = {"expected_version": model.alarms[at].version + stale}

        def act(timeouts):
            (timeout,) = [each for each in timeouts.list(key=key) if each.name == name]
            if minutes is None:
                timeouts.cancel(timeout, **version)
            else:
                timeouts.reschedule(timeout, at=instant(due), **version)

        for system in self.systems:
            if stale:
                with pytest.raises(ChangeRejected, match="VersionMismatch"):
                    act(system.sagas.timeouts)
            else:
                act(system.sagas.timeouts)
        if not stale:
            model.alarms.pop(at) if minutes is None else model.move(at, due)
        self._wake(minutes == 0 and not stale)

    def resolve(self, index, retry):
        """An operator retries or discards a failed message."""
        if failed := self.model.with_status("failed"):
            letter = failed[index % len(failed)]
            letter.status, letter.retried = "waiting" if retry else "done", False
            for system in self.systems:
                if retry:
                    # The model's saga may have ended, and then drops the message.
                    system.sagas.failed.retry(letter.id, force=True)
                else:
                    system.sagas.failed.discard(letter.id)
            self._wake(retry)

    def outage(self, minutes):
        # No order is promised between a retry and the messages that came while it waited.
        if not (self._is_down() or self.model.with_status("waiting")):
            self.down_until = self.model.now + minutes * 60_000
            for system in self.systems:
                system.outage(self.down_until)

    def wait(self, minutes):
        self._step_to(self.model.now)
        for _ in range(minutes):
            start = self.model.now
            for offset in _POLLS:
                self._step_to(start + offset)

    def _send(self, message, lost=False, message_id=None):
        if message_id is None:
            message_id = f"m{len(self.sent)}"
            self.sent.append(message)
        for system in self.systems:
            system.sagas.send(message, message_id=message_id)
        self._wake(self.model.store(message_id, message), lost)

    def _wake(self, made_work, lost=False):
        for system in self.systems:
            system.deliver_wake_ups(lost)
        if made_work and not lost and not self._is_down():
            self.model.work()

    def _step_to(self, moment, poll=True):
        self.model.now = moment
        for system in self.systems:
            system.step_to(moment, poll)
        if poll and not self._is_down():
            self.model.work()

    def _is_down(self):
        return self.model.now < self.down_until
