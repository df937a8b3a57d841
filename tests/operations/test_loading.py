import uuid
from datetime import date, datetime, timedelta, timezone
from decimal import Decimal

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import Field

from celery_sagas import Message
from celery_sagas.admin.operations.cells import Conventions
from celery_sagas.admin.operations.loading import MessageReader
from celery_sagas.api.errors import InvalidArgument


class Invoice(Message):
    number: str
    amount: Decimal
    due_at: datetime
    urgent: bool = False
    reference: uuid.UUID = Field(default_factory=uuid.uuid4)


UTC = Conventions(zone=timezone.utc)
HEADER = "number,amount,due_at\n"
CLEAN = HEADER + "007,1250.50,2031-03-04T10:00Z\nA-2,99,2031-03-25T10:00Z\n"


def load(text, conventions=UTC, **options):
    return MessageReader(Invoice, conventions).csv(text, **options)


def values(loaded):
    return [(m.number, m.amount, m.due_at, m.urgent) for m in loaded.messages]


def test_a_clean_file_gives_its_values():
    assert values(load(CLEAN)) == [
        ("007", Decimal("1250.5"), datetime(2031, 3, 4, 10, tzinfo=timezone.utc), False),
        ("A-2", Decimal(99), datetime(2031, 3, 25, 10, tzinfo=timezone.utc), False),
    ]


SAVED = {
    "windows": CLEAN.replace("\n", "\r\n"),
    "old mac": CLEAN.replace("\n", "\r"),
    "tabs": CLEAN.replace(",", "\t"),
    "spaces": CLEAN.replace(",", " , "),
    "title and empty rows": "Open invoices,,\n,,\n" + CLEAN + ",,\n\n",
    "empty columns": "".join(f",{line},,\n" for line in CLEAN.splitlines()),
    "repeated header": CLEAN.replace("A-2", HEADER + "A-2"),
    "german": "sep=;\nNumber;Amount;Due At\n007;1.250,5 €;04.03.2031 10:00\n"
    "A-2;99;25.03.2031 10:00",
    "american": 'Due at,Number,Amount,Urgent\n3/4/2031 10:00 AM,="007","$1,250.50",FALSE\n'
    "3/25/2031 10:00 AM,A-2,$99.00,\n",
    "other offset": CLEAN.replace("T10:00Z", " 11:00 +01:00"),
}


@pytest.mark.parametrize("text", SAVED.values(), ids=SAVED)
def test_a_file_saved_from_a_spreadsheet_gives_the_same_messages_and_ids(text):
    assert values(load(text)) == values(load(CLEAN))
    assert load(text).ids == load(CLEAN).ids


def test_json_lines_give_the_same_ids_as_csv_in_any_order():
    text = (
        '{"number": "A-2", "amount": 99, "due_at": "2031-03-25T10:00:00Z"}\r\n\r\n'
        '{"due_at": "2031-03-04 10:00", "amount": "1250.5", "number": "007"}'
    )
    assert MessageReader(Invoice, UTC).json_lines(text).ids == load(CLEAN).ids[::-1]


def test_equal_rows_each_count_and_are_pointed_out():
    loaded = load(CLEAN + "A-2,99,2031-03-25T10:00Z\n")
    assert len(set(loaded.ids)) == 3
    assert loaded.notes == ["These lines repeat an earlier one, and count as well: 4."]


def test_headings_can_be_mapped_and_unused_ones_are_named():
    text = "Invoice no,amount,due_at,Owner\n007,1250.5,2031-03-04T10:00Z,sales\n"
    loaded = load(text, columns={"invoice no": "number"})
    assert loaded.ids == load(CLEAN).ids[:1]
    assert loaded.notes == ["Ignored columns that are not fields: Owner."]


def test_options_settle_what_the_file_leaves_open():
    text = "number;amount;due_at\nA;1.250;03/04/31\n"
    (invoice,) = load(text, Conventions(timezone.utc, "dmy", ",")).messages
    assert (invoice.amount, invoice.due_at.date()) == (1250, date(2031, 4, 3))


def test_cells_follow_the_declared_types():
    class Plan(Message):
        start: date
        grace: timedelta
        tags: set[str]
        seats: int | None

    text = 'start,grace,tags,seats\n2031-03-04 00:00,3d,"[""a""]",\n4 Mar 2031,P3D,[],"1,200"\n'
    first, second = MessageReader(Plan).csv(text).messages
    assert first == Plan(start=date(2031, 3, 4), grace=timedelta(3), tags={"a"}, seats=None)
    assert second == Plan(start=date(2031, 3, 4), grace=timedelta(3), tags=set(), seats=1200)


@pytest.mark.parametrize(
    ("text", "advice"),
    [
        (HEADER + "A,1,03/04/2031", "Line 2: due_at: .*ambiguous.*--date-order"),
        (HEADER + "A,1,25/04/2031\nB,1,04/25/2031", "Line 2: .*ambiguous"),
        (HEADER + "A,1,48183.5", "Line 2: due_at: .*not a time"),
        ("number;amount;due_at\nA;1.250;2031-03-04", "1.250 or 1250.*--decimal"),
        (HEADER + "A,1,250.50,2031-03-04", "Line 2: more values than headings"),
        (HEADER + "A,#REF!,2031-03-04", "spreadsheet error"),
        (HEADER + "1.23457E+15,1,2031-03-04", "rounded by a spreadsheet"),
        (HEADER + ",1,2031-03-04", "Line 2: number: it is empty"),
        (HEADER + '"A\nB",1,2031-03-04\n\nC,x,2031-03-04', 'Line 5: amount: "x" is not a number'),
        (HEADER + '"A,1,2031-03-04\nB,1,2031-03-04', "Line 2 is not CSV"),
        (HEADER + "A,x,y\n" * 500, "Line 11: .*\nMore lines have problems.$"),
        ("number,amount\nA,1", "no column for due_at"),
        ("number,Number,amount,due_at\n", 'two columns for "number"'),
        ("number,amount,due_at,urgnt\nA,1,2031-03-04,true", 'looks like "urgent"'),
        ("A,1,2031-03-04", "no header row"),
        (HEADER, "no rows"),
    ],
    ids=lambda value: value[-30:],
)
def test_a_bad_csv_file_is_refused_with_line_and_cause(text, advice):
    with pytest.raises(InvalidArgument, match=advice):
        load(text)


@pytest.mark.parametrize(
    ("text", "advice"),
    [
        ('\n{"number": "A",}', "Line 2: not JSON"),
        ('{"number": "A", "number": "B"}', '"number" is given twice'),
        ('{"numbre": "A"}', 'no field "numbre"'),
        ('{"number": "A", "amount": 1, "due_at": "2031-03-04 10:00"}', "no time zone.*--tz"),
        ('{"number": "A", "amount": NaN, "due_at": "2031-03-04 10:00Z"}', "amount: .*finite"),
        ('[{"number": "A"}]', "JSON array"),
        ('{"number": ' + "[" * 100_000, "nested too deeply"),
    ],
    ids=lambda value: value[:30],
)
def test_a_bad_json_lines_file_is_refused_with_line_and_cause(text, advice):
    with pytest.raises(InvalidArgument, match=advice):
        MessageReader(Invoice).json_lines(text)


@settings(derandomize=True, max_examples=200, deadline=None, database=None)
@given(st.integers(len(HEADER), len(CLEAN)), st.text(',;"\n\r\0 .-e9€', max_size=4))
def test_a_damaged_file_gives_messages_or_advice(position, damage):
    try:
        loaded = load(CLEAN[:position] + damage + CLEAN[position:])
    except InvalidArgument as error:
        assert str(error).startswith("Line ")
    else:
        assert len(loaded.messages) == 2
