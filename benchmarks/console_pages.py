"""python -m benchmarks.console_pages: do the console's pages slow down as timeouts pile up?

It times whole requests, templates included, at 10,000 and at a million timeouts on PostgreSQL.
"""

import argparse
import statistics
import sys
import time
from contextlib import ExitStack
from datetime import datetime, timedelta, timezone

import sqlalchemy as sa
from celery import Celery

from celery_sagas import Sagas
from celery_sagas.console import create_console
from tests.support.servers import fresh_database, missing_servers

SMALL = 10_000
ALLOWED_RATIO = 3
# These give exact totals, so they grow with the table. They are shown, and not held to the ratio.
COUNTING = {
    "Due chart, loaded after the list": ("/timeouts/chart", "due_after"),
    "Status": ("/metrics", "backlog"),
}
# Both sizes cover this span, so the large one is denser rather than longer.
SPAN = timedelta(days=90)

_NUMBERED = """
    FROM (SELECT 'A-' || n AS key, md5('saga' || n)::uuid::text AS saga_id,
                 md5('timeout' || n)::uuid::text AS id, :first + n * :step AS due_at,
                 :now - interval '1 hour' + n * interval '1 millisecond' AS at
          FROM generate_series(0, :count - 1) AS n) AS numbered"""
_FILL = (
    """INSERT INTO celery_sagas_sagas (endpoint, key, saga_type, id, status, state, state_version,
                                       timeout_count, meta, started_at, updated_at)
       SELECT :endpoint, key, 'Invoice', saga_id, 'live',
              convert_to('{"number":"' || key || '"}', 'UTF8'), 1, 1, '{}', at, at""",
    """INSERT INTO celery_sagas_timeouts (endpoint, id, saga_type, key, saga_id, type, payload,
                                          content_type, headers, version, trigger_id, due_at,
                                          status)
       SELECT :endpoint, id, 'Invoice', key, saga_id, 'CheckPayment', '{}', 'application/json',
              '{}', 1, id, due_at, 'waiting'""",
    """INSERT INTO celery_sagas_history (endpoint, event, at, saga_type, key, saga_id, type,
                                         timeout_id, version, due_at, payload)
       SELECT :endpoint, 'requested', at, 'Invoice', key, saga_id, 'CheckPayment', id, 1, due_at,
              '{}'""",
)


def fill(
    engine: sa.Engine, endpoint: str, count: int, first_due: datetime, step: timedelta
) -> None:
    """Add `count` sagas, each with one timeout and its history."""
    now, first = (t.replace(tzinfo=None) for t in (datetime.now(timezone.utc), first_due))
    values = {"endpoint": endpoint, "count": count, "first": first, "step": step, "now": now}
    with engine.execution_options(isolation_level="AUTOCOMMIT").connect() as connection:
        for statement in _FILL:
            connection.execute(sa.text(statement + _NUMBERED), values)
        # What autovacuum would have done while a real table grew.
        connection.exec_driver_sql("VACUUM ANALYZE")


class Console:
    def __init__(self, url: str, count: int) -> None:
        app = Celery("pages", broker="memory://", set_as_current=False)
        app.conf.sagas_database_url = url
        self.sagas = Sagas(app)
        self.sagas.migrate()
        first_due = datetime.now(timezone.utc) + timedelta(hours=1)
        fill(sa.create_engine(url, poolclass=sa.NullPool), "pages", count, first_due, SPAN / count)
        self._client = create_console(self.sagas).test_client()
        deep = (first_due + 0.9 * SPAN).isoformat()
        before, found = self._timeouts(due_after=deep, limit=2)["items"]
        after = self._timeouts(due_after=deep, limit=1)["next"]
        # The address of each page, and a key that it must show.
        self.pages = {
            "First page": ("/timeouts", "A-0"),
            "Page 90% of the way in": (f"/timeouts?after={after}", found["key"]),
            "Search by key": (f"/timeouts?key={before['key']}", before["key"]),
            "History": ("/timeouts/history", f"A-{count - 1}"),
            "One saga": (f"/sagas/{before['saga_id']}", before["id"]),
            **COUNTING,
        }

    def _timeouts(self, **query: object) -> dict:
        return self._client.get("/api/timeouts", query_string=query).json

    def milliseconds(self, page: str) -> float:
        address, expected = self.pages[page]
        began = time.perf_counter()
        response = self._client.get(address)
        took = time.perf_counter() - began
        if response.status_code != 200 or expected not in response.text:
            sys.exit(f"{address} answered {response.status} and does not show {expected}.")
        return took * 1000


def compare(small: Console, large: Console, repeats: int) -> dict[str, tuple[float, float]]:
    medians = {}
    for page in small.pages:
        # In turns, so that other load on the machine falls on both alike.
        pairs = [(small.milliseconds(page), large.milliseconds(page)) for _ in range(repeats + 1)]
        at_small, at_large = map(statistics.median, zip(*pairs[1:], strict=True))
        medians[page] = at_small, at_large
    return medians


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=1_000_000, help="timeouts at the large size")
    parser.add_argument("--repeats", type=int, default=15)
    options = parser.parse_args()
    if "postgresql" in missing_servers():
        sys.exit("Set SAGAS_TEST_POSTGRESQL to the URL of a local server.")
    with ExitStack() as stack:
        consoles = []
        for count in (SMALL, options.count):
            consoles.append(Console(stack.enter_context(fresh_database("postgresql")), count))
            stack.callback(consoles[-1].sagas.close)
        medians = compare(*consoles, options.repeats)
    print(f"| Page | {SMALL:,} timeouts | {options.count:,} timeouts | Ratio |\n|---|--:|--:|--:|")
    for page, (small, large) in medians.items():
        print(f"| {page} | {small:.1f} ms | {large:.1f} ms | {large / small:.1f} |")
    held = [pair for page, pair in medians.items() if page not in COUNTING]
    if any(large > ALLOWED_RATIO * small for small, large in held):
        sys.exit(f"A page took over {ALLOWED_RATIO} times as long.")


if __name__ == "__main__":
    main()
