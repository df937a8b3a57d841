"""Workflows that any release can run: `begin` leaves them half done, and `finish` ends them.

Run as a module, with a database's URL and one or both of those words, it prints what happened.
"""

import itertools
import json
import sys
from datetime import datetime, timezone

from celery import signature

from celery_sagas import CallFailed, Message, Rejected, workflow
from celery_sagas.testing import Harness


class Opened(Message):
    key: str
    numbers: set[int] = {8, 1, 2}


class Vote(Message):
    key: str
    by: str


class Said(Message):
    what: object


class Taken(Exception):
    pass


def reserve(ctx, seat) -> int:
    if seat == 8:
        raise Taken("seat", seat)
    return seat


async def collect(flow):
    while (vote := await flow.receive(Vote)).by != "last":
        if vote.by == "nobody":
            raise Rejected("who?")
        flow.publish(Said(what=[flow.key, vote.by, str(flow.uuid())]))


@workflow(key="key", receives=[Vote])
async def varied(flow, opened: Opened):
    drawn = []
    for number in opened.numbers:
        try:
            drawn.append(await flow.step(reserve, number))
        except Taken as error:
            drawn.append(list(error.args))
        drawn += [str(flow.uuid()), flow.random.random(), flow.changed("now"), str(flow.now)]
        await flow.gather(flow.sleep(10, name="nap"), flow.sleep(15, name="nap"))
    drawn.append(await flow.first(flow.call(signature("slow")), flow.sleep(30)))
    await flow.first(collect(flow), flow.sleep(500))
    try:
        await flow.call(signature("charge", [flow.key]))
    except CallFailed:
        if flow.key == "declined":
            raise
    flow.publish(Said(what=[flow.key, drawn, str(flow.uuid()), flow.random.random()]))


class Veto(Vote):
    pass


@workflow(key="key", receives=[Vote])
async def picky(flow, opened: Opened):
    await flow.receive(Veto, timeout=1)
    await flow.first(flow.receive(Vote), flow.sleep(1))
    await flow.receive(Vote)
    await flow.sleep(10)
    await flow.first(collect(flow), flow.sleep(0))
    await flow.sleep(3600)


def leave_untaken(h):
    """The code takes or rejects each vote until the "last" one, and leaves the two after it."""
    h.send(Opened(key="k")), h.advance(3)
    h.send(Veto(key="k", by="ann"))
    for by in ("nobody", "b" * 3000, "last", "cat"):
        h.send(Vote(key="k", by=by))
    h.advance(20), h.send(Veto(key="k", by="dan"))


def begin(h):
    h.stub("charge", raises=ValueError)
    for key in ("declined", "voting", "racing", "napping"):
        h.send(Opened(key=key))
        for by in ("ann", "nobody", "bob", *["last"] * (key == "declined")):
            h.send(Vote(key=key, by=by))
        h.advance({"declined": 200, "voting": 60, "racing": 30, "napping": 22}[key])


def finish(h):
    h.stub("charge"), h.advance(100)
    for key in ("voting", "racing", "napping"):
        h.send(Vote(key=key, by="last"))


def main(url, *phases):
    # An instance's chance is drawn from its id, so each run must give it the same one.
    numbers = itertools.count()
    sys.modules["celery_sagas.store.sagas"].new_id = lambda: f"saga-{next(numbers)}"
    minute, second = (0, 0) if phases[0] != "finish" else (5, 12)
    now = datetime(2031, 1, 1, 0, minute, second, tzinfo=timezone.utc)
    code = picky if "leave_untaken" in phases else varied
    with Harness(code, database=url, now=now, raise_errors=False) as h:
        for phase in phases:
            globals()[phase](h)
        print(json.dumps([each.what for each in h.messages(Said)]))


if __name__ == "__main__":
    main(*sys.argv[1:])
