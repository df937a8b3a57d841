"""Whatever arrives, a parser gives something that can be stored or says what is wrong."""

import bz2
import lzma
import sys
import zlib
from dataclasses import replace
from datetime import datetime, timezone
from uuid import uuid4

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from celery_sagas import InvalidArgument
from celery_sagas.api import codec
from celery_sagas.broker import compression, envelope, inbox, requests
from celery_sagas.engine.meta import TaskMeta
from celery_sagas.engine.rows import OutboxRow
from celery_sagas.timeouts.requests import request_row
from tests.limits.app import Data
from tests.support.servers import fresh_database
from tests.support.site import deployed

seeded = settings(
    max_examples=150,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
ID = "0b0e7e0c-7a54-4a4e-9a43-0d6f3c3f5a11"
MAX_BYTES = 1000

texts = st.text(st.characters(exclude_categories=()), max_size=12) | st.sampled_from(
    ["", " ", "\x00", "\ud800", "\uffff", "x" * 256, "9" * 255, "-1", "1e9", "٣", ID.upper()]
)
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | texts | st.binary(max_size=5),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(texts, inner, max_size=3),
    max_leaves=5,
)


@st.composite
def damaged(draw, good, replacements):
    """A good input with a field or two dropped or replaced, at any depth."""
    result = dict(good)
    for name in draw(st.lists(st.sampled_from(sorted(good)), max_size=2, unique=True)):
        if draw(st.integers(0, 4)) == 0:
            del result[name]
        elif good[name] and isinstance(good[name], dict) and draw(st.booleans()):
            result[name] = draw(damaged(good[name], replacements))
        else:
            result[name] = draw(replacements)
    return result


SAGA = {"saga_type": "Hoard", "key": "k", "saga_id": ID}
ENVELOPE = {
    "version": 1,
    "id": "a",
    "type": "Data",
    "body": {"key": "k"},
    "headers": {"tenant": "acme"},
    "reply_to": {"endpoint": "shop", "saga": SAGA},
    "saga": SAGA,
}
REQUEST = requests.request_headers(
    operation_id=ID,
    saga_type="Hoard",
    saga_id=ID,
    timeout_id=ID,
    expected_version=1,
    change="Reschedule",
    due_at=datetime(2031, 3, 4, tzinfo=timezone.utc),
    content_type="application/json",
    actor="ops",
    reason="asked",
)
almost_times = st.from_regex(
    r"(0000|0001|2031|9999)-[01]\d-[0-3]\d[T ][0-2]\d:[0-6]\d:[0-6]\d(:\d{6} Z|[+-][0-2]\d:00|Z)?",
    fullmatch=True,
)


@pytest.fixture(scope="module")
def sagas():
    with (
        fresh_database("postgresql") as url,
        deployed("tests.limits.app", url, "memory://", sagas_retry_delays=[]) as site,
    ):
        yield site.sagas


@seeded
@given(data=damaged(ENVELOPE, values) | values)
def test_an_envelope_is_stored_or_refused(sagas, data):
    try:
        row = envelope.unwrap(data, MAX_BYTES)
    except InvalidArgument as error:
        assert str(error).startswith(("The envelope", "The message"))
        return
    assert (row.message_id, row.type) == (data["id"], data["type"])
    with sagas._parts.runtime.transaction() as store:
        stored = store.messages.add_claimed(row, "claim", store.now())
        store.failed.park(replace(stored, failed_at=store.now()))
        (found,) = store.failed.with_ids([row.message_id])
        store.messages.delete([found.seq])
    assert (found.type, found.body, found.key) == (row.type, row.body, row.key)


@seeded
@given(
    headers=damaged(REQUEST, texts | almost_times),
    body=st.binary(max_size=3),
    broker_id=st.none() | texts,
)
def test_a_request_is_stored_or_refused(sagas, headers, body, broker_id):
    try:
        request = requests.parse_request(headers, body, broker_id, MAX_BYTES)
    except InvalidArgument as error:
        assert any(words in str(error) for words in ("header", "request", "too long"))
        return
    assert request.change.payload == (body or None)
    row = request_row(*request, headers)
    row.message_id = str(uuid4())
    inbox.accept_request(sagas._parts.runtime, sagas._parts.loop.handle_claimed, row)
    assert sagas.failed.list() == []


@seeded
@given(text=texts, headers=st.dictionaries(texts, texts, max_size=2))
def test_what_is_wrapped_unwraps_unchanged(text, headers):
    body, _ = codec.capture(Data(anything=text), MAX_BYTES)
    meta = TaskMeta(reply_to={"endpoint": "shop", **SAGA}, saga=SAGA)
    sent = OutboxRow("a", "envelope", "Data", "there", body, headers, meta)

    row = envelope.unwrap(envelope.wrap(sent), MAX_BYTES)

    assert (row.body, row.headers, row.meta.reply_to) == (body, headers, meta.reply_to)


@pytest.mark.parametrize(("method", "module"), [("gzip", zlib), ("bzip2", bz2), ("lzma", lzma)])
def test_compressed_data_is_read_whole_or_refused(method, module):
    packed = module.compress(b"x" * MAX_BYTES)
    assert compression.decompress(packed, method, MAX_BYTES) == b"x" * MAX_BYTES
    with pytest.raises(InvalidArgument, match="expands"):
        compression.decompress(packed, method, MAX_BYTES - 1)
    with pytest.raises(InvalidArgument, match="cut short"):
        compression.decompress(packed[:-1], method, MAX_BYTES)


@pytest.mark.parametrize("name", ["tripwire", "tripwire.Data", "tripwire:Data", "Data, tripwire"])
def test_no_name_from_the_wire_is_imported(deploy, sqlite_url, tmp_path, monkeypatch, name):
    (tmp_path / "tripwire.py").write_text("from tests.limits.app import Data")
    monkeypatch.syspath_prepend(tmp_path)
    sagas = deploy("tests.limits.app", sqlite_url, "memory://", sagas_retry_delays=[]).sagas
    tasks, saga = sagas.app.tasks, SAGA | {"saga_type": name}
    address = {**saga, "call": ID, "attempt": 1, "task": name, "task_id": "t", "keep_result": True}
    headers = REQUEST | {requests.PREFIX + "SagaType": name, requests.CONTENT_TYPE: name}

    tasks["celery_sagas.receive"](ENVELOPE | {"id": "type", "type": name, "saga": None})
    tasks["celery_sagas.receive"](ENVELOPE | {"id": "saga", "saga": saga})
    tasks["celery_sagas.succeeded"]({"py/object": name, "__class__": name}, address=address)
    tasks["celery_sagas.failed"]("t", {"exc_module": name, "exc_type": "Data"}, address=address)
    request = requests.parse_request(headers, b"{}", None, MAX_BYTES)
    inbox.accept_request(
        sagas._parts.runtime, sagas._parts.loop.handle_claimed, request_row(*request, headers)
    )
    while sagas._parts.loop.step():
        pass

    assert [name in entry.error for entry in sagas.failed.list()] == [True, True]
    assert "tripwire" not in sys.modules
