"""Any value comes back equal, though on PostgreSQL it is written into the statement's text."""

from dataclasses import replace
from datetime import datetime, timedelta, timezone
from decimal import Decimal

import pytest
import sqlalchemy as sa
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

from celery_sagas.api.times import EARLIEST
from celery_sagas.engine.meta import MessageMeta
from celery_sagas.store.columns import Bytes, LongText, UtcTime
from celery_sagas.store.dialects.script import Script
from celery_sagas.store.faults import fault_of
from tests.store.rows import T0, claim, ids, message, on_postgresql, stored

quick = settings(
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=60,
    suppress_health_check=list(HealthCheck),
)
AWKWARD = [
    *"'\"\\%\x00\ud83d\ude00\uffff{},;\n\r\t ?😀é",
    *("\\'", "''", "%s", "%%", "%(p_endpoint)s", ":rows", "$1", "$$", "--", "/*", "E'"),
    *("\\x00", "\\u0000", "\uffff0041", "NULL"),
]
pieces = st.sampled_from(AWKWARD) | st.characters(exclude_categories=())
texts = st.lists(pieces, max_size=8).map("".join)
blobs = st.binary(max_size=20) | texts.map(lambda text: text.encode("utf-8", "surrogatepass"))
zones = st.sampled_from([0, 0, 345, -480]).map(lambda minutes: timezone(timedelta(minutes=minutes)))
times = st.datetimes(EARLIEST.replace(tzinfo=None, day=3), datetime(9999, 12, 29), timezones=zones)

ECHO = sa.select(
    sa.bindparam("text", type_=LongText()),
    sa.bindparam("blob", type_=Bytes),
    sa.bindparam("time", type_=UtcTime()),
)


def check_round_trips(runtime, text, blob, time, prepared=False):
    """Through a bulk insert, a single one, an update, and a look-up in a list."""
    content = {"message_id": text, "type": text, "headers": {text: text}, "body": blob}
    row = replace(message("", ordered_at=time, key=text, meta=MessageMeta(problem=text)), **content)
    with runtime.transaction() as store:
        if prepared:
            store.sql.reuse_plans()
        bulk, plain = stored(store, row, message("plain"))
        assert {name: getattr(bulk, name) for name in vars(row)} == vars(row)
        store.messages.add_now(row, 1)
        [single] = claim(store, lane=1)
        store.messages.update([plain.seq], error=text, failed_at=time, **content)
        [updated] = store.failed.with_ids([text, "absent"])
        assert (updated.error, updated.failed_at) == (text, time)
        for found in (single, updated):
            assert {name: getattr(found, name) for name in content} == content
        store.messages.delete([bulk.seq, plain.seq, single.seq])


@pytest.fixture(params=[True, False], ids=["conforming", "not conforming"])
def scripted(request, runtime):
    """Its one pooled connection has that standard_conforming_strings."""
    with runtime.connect() as store:
        store.sql.execute(sa.text(f"SET standard_conforming_strings = {request.param}"))
    yield runtime
    with runtime.connect() as store:
        setting = store.sql.driver.info.parameter_status("standard_conforming_strings")
    assert setting == ("on" if request.param else "off")


@quick
@given(texts, blobs, times)
@example("".join(AWKWARD[:20]), bytes(range(256)), T0)
def test_any_value_is_stored_exactly(runtime, text, blob, time):
    check_round_trips(runtime, text, blob, time)


@on_postgresql
@quick
@given(texts, blobs, times)
def test_any_value_is_stored_exactly_however_the_server_reads_backslashes(
    scripted, text, blob, time
):
    check_round_trips(scripted, text, blob, time)


@pytest.mark.parametrize("url", ["postgresql"], indirect=True)
@quick
@given(texts, blobs, times)
def test_any_value_is_stored_exactly_by_a_prepared_statement(runtime, text, blob, time):
    check_round_trips(runtime, text, blob, time, prepared=True)


@on_postgresql
@quick
@given(st.lists(st.tuples(texts, blobs, times), min_size=1, max_size=4))
@example([(each, b"", T0) for each in AWKWARD])
def test_each_statement_of_a_script_gets_its_own_values_back(scripted, values):
    with scripted.connect() as store:
        answers = []
        for text, blob, time in values:
            store.sql.do(ECHO, text="unread", blob=b"", time=T0)
            answers.append(store.sql.ask(ECHO, text=text, blob=blob, time=time))
    assert [tuple(row) for rows in answers for row in rows] == values


@pytest.mark.parametrize("url", ["postgresql"], indirect=True)
def test_statements_share_a_round_trip_until_an_answer_is_read(runtime, monkeypatch):
    sizes, run = [], Script._run

    def counting(script, driver, waiting, commits):
        sizes.append(len(waiting))
        run(script, driver, waiting, commits)

    monkeypatch.setattr(Script, "_run", counting)
    with runtime.transaction() as store:
        store.messages.add([message("a")])
        store.messages.add([message("b")])
        assert sizes == []
        assert ids(claim(store)) == ["a", "b"]
    assert sizes == [3]


@on_postgresql
def test_a_failed_script_writes_nothing_and_its_error_does_not_quote_the_values(runtime):
    with pytest.raises(sa.exc.DBAPIError) as raised, runtime.connect() as store:
        store.messages.add([message("private")])
        store.sql.do(sa.text("SELECT 1 / 0"))
    assert "private" not in str(raised.value)
    assert fault_of(raised.value) is None
    assert runtime.transact(claim) == []


@on_postgresql
def test_a_script_that_loses_its_connection_is_an_outage(runtime):
    with pytest.raises(sa.exc.DBAPIError) as raised, runtime.transaction() as store:
        store.messages.add([message("lost")])
        store.sql.do(sa.text("SELECT pg_terminate_backend(pg_backend_pid())"))
    assert fault_of(raised.value) == "outage"
    assert runtime.transact(claim) == []


@on_postgresql
def test_it_is_the_driver_that_quotes(runtime):
    """It knows how to write a type that we have never heard of."""
    echo = sa.select(sa.cast(sa.bindparam("given"), sa.Text))
    with runtime.connect() as store:
        assert [tuple(row) for row in store.sql.ask(echo, given=Decimal("-1.50"))] == [("-1.50",)]
