"""The campaign's checker, on small ledgers whose one fault is known."""

import pytest

from chaos.checker import check, wrongly_parked
from chaos.ledger import Entry

# An invoice is issued and extended; its timeout fires; it is paid late; a reminder is mailed.
SOUND = {
    "sent issue": Entry("sent", "issue", "A", note="first"),
    "sent extend": Entry("sent", "extend", "A", note="first"),
    "stored first": Entry("stored", "first", at=1),
    "issue": Entry("handled", "issue", "A", step=1, due=10),
    "extend": Entry("handled", "extend", "A", step=2),
    "moved": Entry("moved", "issue", "A", step=2, due=20),
    "fired": Entry("fired", "issue", "A", step=3, at=30),
    "sent pay": Entry("sent", "pay", "A", note="second"),
    "stored second": Entry("stored", "second", at=21),
    "pay": Entry("handled", "pay", "A", step=4),
    "enqueued": Entry("enqueued", "mail", at=30),
    "ran": Entry("ran", "mail", note="id-1"),
}


def changed(name, **fields):
    return {name: SOUND[name]._replace(**fields)}


def found(changes):
    verdict = check(filter(None, (SOUND | changes).values()))
    return {kind: len(findings) for kind, findings in verdict.findings.items() if findings}


@pytest.mark.parametrize(
    "changes",
    [
        pytest.param({}, id="as it is"),
        pytest.param({"again": SOUND["ran"]}, id="a task runs twice under one id"),
        pytest.param(
            {"ran": None, "wipe": Entry("unsafe", "broker", at=31)}, id="the broker loses a task"
        ),
        pytest.param(
            {"fired": None, "cancel": Entry("cancelled", "issue")} | changed("pay", step=3),
            id="a cancelled timeout does not fire",
        ),
    ],
)
def test_a_sound_ledger_is_clean(changes):
    assert found(changes) == {}


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("lost", {"pay": None}),
        ("lost", {"fired": None} | changed("pay", step=3)),
        ("lost", {"ran": None, "wipe": Entry("unsafe", "broker", at=29)}),
        ("doubled", {"again": SOUND["pay"]._replace(step=5)}),
        ("doubled", {"again": SOUND["fired"]._replace(step=5)}),
        ("doubled", {"again": SOUND["ran"]._replace(note="id-2")}),
        ("early", changed("fired", at=19.999999)),
        ("early", {"cancel": Entry("cancelled", "issue")}),
        ("overtaking", changed("stored second", at=19)),
        ("overtaking", changed("stored second", at=19) | changed("pay", step=None)),
        ("overlapping", changed("pay", step=3)),
        ("overlapping", changed("pay", step=5)),
        ("uncommitted", {"sent pay": None}),
        ("uncommitted", {"enqueued": None}),
        ("uncommitted", {"stray": Entry("fired", "other", "A", step=5, at=40)}),
    ],
)
def test_one_broken_promise_is_one_finding(kind, changes):
    assert found(changes) == {kind: 1}


HUNG = (b'{"item": "hang-1"}', "It passed its time limit.")


@pytest.mark.parametrize(
    ("parked", "findings"),
    [
        pytest.param([HUNG], 0, id="as it should be"),
        pytest.param([], 1, id="not parked"),
        pytest.param([HUNG, HUNG], 1, id="parked twice"),
        pytest.param([(HUNG[0], "The worker died.")], 1, id="for another cause"),
        pytest.param([(b'{"item": "hang-12"}', HUNG[1]), HUNG], 1, id="with a neighbour"),
    ],
)
def test_only_the_doomed_are_parked_and_each_for_its_cause(parked, findings):
    doomed = [Entry("doomed", "hang-1", note="time limit")]

    assert len([*wrongly_parked(doomed, parked)]) == findings
