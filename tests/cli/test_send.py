import pytest

from celery_sagas.admin.cli import files
from tests.operations.desk import DUE

CLEAN = "number,due\nZoë-1,2131-03-04T10:00Z\n007,2131-03-04T10:00Z\n"


@pytest.fixture
def load(desk, tmp_path):
    def load(content, *options, name="invoices.csv", code=0):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return desk.run(
            "send", "InvoiceIssued", "--file", str(tmp_path / name), *options, code=code
        )

    return load


def started(desk):
    desk.work()
    return sorted((t.key, t.due_at, t.version) for t in desk.sagas.timeouts.list())


def test_one_message_is_sent_as_json_or_as_fields(desk):
    desk.run("send", "InvoiceIssued", '{"number": "A", "due": "2131-03-04T10:00:00Z"}')
    fields = ("number=B", "due=2131-03-04 11:00", "--tz", "Europe/Berlin", "--message-id", "b")
    for _ in range(2):
        assert desk.run("send", "invoice-issued", *fields).stdout == "b\n"
    assert started(desk) == [("A", DUE, 1), ("B", DUE, 1)]


def test_a_file_loaded_again_starts_nothing_twice_however_it_was_saved(desk, load):
    assert load(CLEAN, "--dry-run").stdout.startswith("Would send 2 messages.")
    assert load(CLEAN).stdout == "Sent 2 messages.\n"
    desk.work()
    saved = "Number;Due\r\nNEW;04.03.2131 11:00\r\nZoë-1;04.03.2131 11:00\r\n;\r\n"
    german = ("--tz", "Europe/Berlin", "--date-order", "dmy")
    again = load(saved.encode("utf-8-sig"), *german)
    assert again.stdout == "Sent 1 message. Left out 1 that an earlier load sent.\n"
    load(saved.encode("cp1252"), *german, "--encoding", "cp1252")
    lines = '{"number": "007", "due": "2131-03-04T10:00:00Z"}\n'
    desk.run("send", "InvoiceIssued", "--file", "-", input=lines)
    assert started(desk) == [("007", DUE, 1), ("NEW", DUE, 1), ("Zoë-1", DUE, 1)]


def test_the_same_rows_under_another_header_are_other_messages(load):
    load(CLEAN, "--header", "tenant=a")
    assert load(CLEAN, "--header", "tenant=b").stdout == "Sent 2 messages.\n"


def test_a_bad_file_is_named_and_none_of_it_is_sent(desk, load, monkeypatch):
    assert "Line 4: due:" in load(CLEAN + "C,soon\n", code=2).stderr
    assert "Line 4: " in load(CLEAN + "C" * 300 + ",2131-03-04T10:00Z\n", code=2).stderr
    assert "Line 2 of" in load(CLEAN.encode("cp1252"), code=2).stderr
    assert "--encoding" in load(CLEAN.encode("utf-16"), code=2).stderr
    assert "Save its sheet as CSV" in load(b"PK", name="invoices.XLSX", code=2).stderr
    monkeypatch.setattr(files, "MAX_MEGABYTES", 0)
    assert "over the limit" in load(CLEAN, code=2).stderr
    assert desk.ops.status().backlog == 0


def test_a_bad_message_is_refused_with_its_cause(desk):
    for args, advice in [
        (("InvoiceIsued", "{}"), 'Did you mean "InvoiceIssued"'),
        (("InvoiceIssued", "number=A"), "due: Field required"),
        (("InvoiceIssued", "invoices.csv"), "needs --file"),
        (("InvoiceIssued", "{number: A}"), "double quotes"),
        (("InvoiceIssued", "number=A", "due=2131-03-04"), "no time zone"),
        (("Remind",), "Nothing in"),
    ]:
        assert advice in desk.run("send", *args, code=2).stderr, args
    assert desk.ops.status().backlog == 0
