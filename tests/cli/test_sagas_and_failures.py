import json

from tests.operations.billing import Charge, InvoicePaid, SeatBooked


def test_show_gives_state_timeouts_and_timeline(desk):
    timeout = desk.issue()
    text = desk.run("show", "Invoice", "A-1").stdout
    assert all(part in text for part in ('"number": "A-1"', timeout.id, "started", "InvoiceIssued"))
    shown = desk.json("show", timeout.saga_id)
    assert (shown["status"], shown["state"]) == ("live", {"number": "A-1", "notes": []})
    assert 'No Invoice has the key "B"' in desk.run("show", "Invoice", "B", code=1).stderr


def test_show_gives_the_messages_held_for_a_saga_that_has_not_started(desk):
    desk.handle(InvoicePaid(number="B-7"), SeatBooked(flight="LH1", seat=7))
    assert "InvoicePaid  held" in desk.run("show", "Invoice", "B-7").stdout
    assert [(s["type"], s["status"]) for s in desk.json("list")] == [
        ("Invoice", "pending"),
        ("Seat", "live"),
    ]
    assert '["LH1","7"]' in desk.run("list", "--key", "LH1,7").stdout


def test_a_failed_message_is_read_corrected_and_retried(desk):
    desk.handle(Charge(card="bad"))
    (entry,) = desk.json("failed", "list")
    assert (entry["body"], entry["attempts"], entry["headers"]) == ('{"card":"bad"}', 1, {})
    assert "Declined: bad" in desk.run("failed", "list").stdout
    assert "Traceback" in desk.run("failed", "show", entry["id"]).stdout
    desk.run("failed", "retry", entry["id"], "--body", '{"card": "good"}')
    desk.work()
    assert desk.run("failed", "list").stdout == "No failed messages.\n"
    desk.run("failed", "retry", entry["id"], code=1)


def test_failed_messages_are_retried_and_discarded_by_filter(desk):
    desk.handle(Charge(card="stolen"), Charge(card="expired"), Charge(card="expired"))
    desk.run("failed", "discard", "--yes", code=2)
    desk.run("failed", "discard", "--error", "", "--yes", code=2)
    retried = desk.run("failed", "retry", "--error", "expired", "--failed-after", "-1h", "--yes")
    assert retried.stdout.endswith("Retrying 2 failed messages.\n")
    desk.run("failed", "discard", "--all", input="y\n")
    status = desk.json("status")
    assert (status["backlog"], status["failed"]) == (2, 0)


def test_status_can_fail_on_failed_messages(desk):
    desk.handle(Charge(card="bad"))
    assert desk.run("status").stdout.endswith("Nothing is overdue.\n")
    assert "failed list holds 1" in desk.run("status", "--max-failed", "0", code=1).stdout


def test_the_diagram_shows_what_a_saga_takes_and_sends(desk):
    assert desk.run("diagram", "Invoice").stdout.split("\n    ") == [
        "flowchart LR",
        'n1(["InvoiceIssued"])',
        'n2[["Invoice"]]',
        'n3(["InvoicePaid"])',
        'n4(["CheckPayment"])',
        'n5(["Remind"])',
        'n6(["InvoiceOverdue"])',
        'n1 == "starts" ==> n2',
        'n3 -- "continues, may complete" --> n2',
        'n4 -. "fires" .-> n2',
        'n5 -. "fires" .-> n2',
        "n2 -. requests .-> n4",
        "n2 -. requests .-> n5",
        "n2 -- publishes --> n6\n",
    ]
    assert '["charge"]' in desk.run("diagram").stdout
    desk.run("diagram", "Nothing", code=1)


def test_any_python_string_is_shown_and_found(desk):
    odd = "a\0\udc80\N{SNOWMAN}"
    id = desk.issue(odd).id
    desk.run("timeouts", "reschedule", id, "--payload", json.dumps({"note": odd}))
    shown = desk.json("show", "Invoice", odd)
    assert (shown["state"]["number"], shown["timeouts"][0]["message"]["note"]) == (odd, odd)
    assert json.loads(shown["timeouts"][0]["payload"]) == {"note": odd}
    assert "a\\x00\\udc80\N{SNOWMAN}" in desk.run("show", "Invoice", odd).stdout
