import json
from datetime import datetime, timedelta, timezone
from itertools import pairwise
from zoneinfo import ZoneInfo

import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st

from celery_sagas.admin.console.web.chart import Span
from celery_sagas.admin.console.web.display import difference, fingerprint, pretty

DOCUMENTS = st.recursive(
    st.none() | st.integers() | st.text(),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
    max_leaves=8,
)


@seed(2)
@settings(max_examples=100, deadline=None, database=None)
@given(DOCUMENTS)
def test_json_is_laid_out_as_usual_and_comes_back_from_a_form_as_untouched(document):
    stored = json.dumps(document, ensure_ascii=False).encode()

    assert pretty(stored) == json.dumps(document, ensure_ascii=False, indent=2)
    assert fingerprint(pretty(stored).replace("\n", "\r\n")) == fingerprint(stored)


def test_laying_out_rounds_no_number():
    assert (
        pretty(b'{"amount":0.10000000000000000010}') == '{\n  "amount": 0.10000000000000000010\n}'
    )


def test_a_difference_shows_the_changed_field():
    lines = difference(b'{"a":1,"b":2}', b'{"a": 1, "b": 3}')

    assert lines == [" {", '   "a": 1,', '-  "b": 2', '+  "b": 3', " }"]


@pytest.mark.parametrize(("span", "hours"), [("day", {1}), ("month", {24, 25})])
def test_chart_bars_follow_the_viewers_clock_across_a_clock_change(span, hours):
    now = datetime(2031, 10, 25, 20, 30, tzinfo=timezone.utc)

    edges = Span(span=span).edges(now, ZoneInfo("Europe/Berlin"))

    assert edges == sorted(set(edges))
    assert {(end - start) / timedelta(hours=1) for start, end in pairwise(edges[2:-1])} == hours
