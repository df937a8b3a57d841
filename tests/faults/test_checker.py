"""The campaign's checker, on small ledgers whose one fault is known."""

import pytest

from chaos.__main__ import table
from chaos.checker import check, never_inline, wrongly_parked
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
# One workflow completes, and an order is regretted and undone.
SOUND |= {
    "begin flow": Entry("begun", "flow", note="{ticket} 4"),
    "step": Entry("stepped", "flow", note="t1"),
    "counted": Entry("counted", "flow", note="1 1 1"),
    "end flow": Entry("ended", "flow", note="t1 4"),
    "begin order": Entry("begun", "order", note="paid"),
    "did": Entry("did", "reserve", "order", at=1),
    "regret": Entry("regretted", "order"),
    "undid": Entry("undid", "reserve", "order", at=2),
    "end order": Entry("ended", "order", note="aborted"),
}
# The invoice's first two messages are in line, and a scan waits for a saga that never started.
SOUND |= {
    "first in line": Entry("lined-up", "issue", "A"),
    "second in line": Entry("lined-up", "extend", "A"),
    "sent scan": Entry("sent", "scan", "B"),
    "scan": Entry("looks-up", "scan", "B"),
}
# One call succeeds, and another is cancelled while its first run is under way.
SOUND |= {
    "call": Entry("called", "errand"),
    "errand ran": Entry("ran", "errand", note="id-3"),
    "answer": Entry("answered", "errand", note="errand"),
    "call poll": Entry("called", "poll"),
    "poll started": Entry("started", "poll", due=4, at=6),
    "stop": Entry("stopped", "poll", at=5),
    "poll answer": Entry("answered", "poll", note="aborted"),
}
# A document is edited, and then indexed by the only task of its key.
SOUND |= {"edit": Entry("edited", "edit", "D"), "index": Entry("indexed", "D", note="1 1")}
# A task starts after its share's back-off has ended.
SOUND |= {
    "held": Entry("held", "back-off", "a", due=20, note="10"),
    "metered": Entry("metered", "request", "a", due=11, at=21),
}
# The first run of the call that succeeds is inline.
SOUND |= {"inline": Entry("inlined", "id-3", "chaos.errands.plain", note="run-1")}


def changed(name, **fields):
    return {name: SOUND[name]._replace(**fields)}


def found(changes):
    verdict = check(filter(None, (SOUND | changes).values()))
    return {kind: len(findings) for kind, findings in verdict.findings.items() if findings}


@pytest.mark.parametrize(
    "changes",
    [
        pytest.param({}, id="as it is"),
        pytest.param({"again": SOUND["inline"]._replace(at=1)}, id="one run is recorded twice"),
        pytest.param({"again": SOUND["ran"]}, id="a task runs twice under one id"),
        pytest.param({"again": SOUND["did"]._replace(at=3)}, id="a stray copy follows the undo"),
        pytest.param(
            {"poll started": None} | changed("poll answer", note="unstarted"),
            id="a cancelled task never starts",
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
        ("lost", {"ran": None}),
        ("lost", changed("index", note="0 1")),
        ("not unique", changed("index", note="1 2")),
        ("lost", {"errand ran": None}),
        ("after cancel", changed("poll started", due=5.001)),
        ("after cancel", changed("poll answer", note="unstarted")),
        ("waiting", {"answer": None}),
        ("waiting", {"poll answer": None}),
        ("doubled", {"again": SOUND["answer"]}),
        ("wrong result", changed("answer", note="ValueError: flaky")),
        ("uncommitted", {"call poll": None}),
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
        ("doubled", {"again": SOUND["step"]}),
        ("doubled", {"again": SOUND["end order"]}),
        ("waiting", {"end flow": None}),
        ("over limit", changed("counted", note="1 1 1 1")),
        ("over limit", changed("counted", note="2")),
        ("while held", changed("metered", at=19)),
        ("while held", changed("metered", at=19, saga="b") | changed("held", saga="everyone")),
        ("not undone", {"undid": None}),
        ("not undone", changed("undid", at=0.5)),
        ("wrong result", changed("step", note="t2")),
        ("wrong result", {"regret": None}),
        ("wrong result", {"stray": Entry("undid", "reserve", "flow")}),
        ("out of order", changed("issue", step=2) | changed("extend", step=1)),
        ("stranded", changed("scan", saga="A")),
        ("wrongly inline", {"again": SOUND["inline"]._replace(note="run-2")}),
        ("wrongly inline", changed("inline", saga="chaos.undo")),
    ],
)
def test_one_broken_promise_is_one_finding(kind, changes):
    assert found(changes) == {kind: 1}


def test_a_campaign_in_which_no_call_ran_inline_fails():
    without = [entry for entry in SOUND.values() if entry.event != "inlined"]

    assert [*never_inline(check(SOUND.values()))] == []
    assert [*never_inline(check(without))] == ["no call ran inline"]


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


def test_the_figures_are_a_markdown_table_with_totals():
    verdicts = {
        "postgresql-redis": check(SOUND.values()),
        "mariadb-redis": check((SOUND | changed("counted", note="4")).values()),
    }

    assert [*table(verdicts, faults=600)][2:] == [
        "| PostgreSQL, Redis | 3 | 1 | 4 | 1 | 1 | 1 | 1 | 600 | 0 |",
        "| MariaDB, Redis | 3 | 1 | 4 | 1 | 1 | 1 | 1 | 600 | 1 |",
        "| Total | 6 | 2 | 8 | 2 | 2 | 2 | 2 | 1,200 | 1 |",
    ]
