"""python -m benchmarks.console_pages: do the console's pages slow down as data piles up?

It times whole requests on PostgreSQL, templates included: the lists at 10,000 and at a million
timeouts, and one saga's page at 100 and at 10,000 entries of its journal.
"""

import argparse
import statistics
import sys
import time
from contextlib import ExitStack
from datetime import datetime, timedelta, timezone

import sqlalchemy as sa
from celery import Celery

from celery_sagas import Context, Message, Saga, Sagas, handles, starts
from celery_sagas.console import create_console
from tests.support.driven import Driven
from tests.support.servers import fresh_database, missing_servers

SMALL = 10_000
ALLOWED_RATIO = 3
SHORT_STORY, LONG_STORY, ALLOWED_FOR_STORY = 100, 10_000, 1.2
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
                                       pending_timeouts, meta, started_at, updated_at)
       SELECT :endpoint, key, 'Invoice', saga_id, 'live',
              convert_to('{"number":"' || key || '"}', 'UTF8'), 1, 1, '{}', at, at""",
    """INSERT INTO celery_sagas_timeouts (endpoint, id, saga_type, key, saga_id, type, payload,
                                          content_type, headers, version, trigger_id, due_at,
                                          status)
       SELECT :endpoint, id, 'Invoice', key, saga_id, 'CheckPayment', '{}', 'application/json',
              '{}', 1, id, due_at, 'waiting'""",
    """INSERT INTO celery_sagas_events (endpoint, event, at, saga_type, key, saga_id, type,
                                        timeout_id, version, due_at, payload, details, in_journal,
                                        ages_from)
       SELECT :endpoint, 'requested', at, 'Invoice', key, saga_id, 'CheckPayment', id, 1, due_at,
              '{}', '{}', false, at""",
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


class Pages:
    """`pages` has the address of each page, and some text that it must show."""

    pages: dict[str, tuple[str, str]]

    def __init__(self, sagas: Sagas) -> None:
        self.sagas, self._client = sagas, create_console(sagas, auth=False).test_client()

    def milliseconds(self, page: str) -> float:
        address, expected = self.pages[page]
        began = time.perf_counter()
        response = self._client.get(address)
        took = time.perf_counter() - began
        if response.status_code != 200 or expected not in response.text:
            sys.exit(f"{address} answered {response.status} and does not show {expected}.")
        return took * 1000


class Console(Pages):
    def __init__(self, url: str, count: int) -> None:
        app = Celery("pages", broker="memory://", set_as_current=False)
        app.conf.sagas_database_url = url
        super().__init__(Sagas(app))
        self.sagas.migrate()
        first_due = datetime.now(timezone.utc) + timedelta(hours=1)
        fill(sa.create_engine(url, poolclass=sa.NullPool), "pages", count, first_due, SPAN / count)
        deep = (first_due + 0.9 * SPAN).isoformat()
        before, found = self._timeouts(due_after=deep, limit=2)["items"]
        after = self._timeouts(due_after=deep, limit=1)["next"]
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


class Opened(Message):
    account: str


class Booked(Message):
    account: str
    amount: int


class Account(Saga, key="account", journal="full"):
    account: str
    balance: int = 0

    @starts
    def opened(self, message: Opened, ctx: Context) -> None:
        pass

    @handles
    def booked(self, message: Booked, ctx: Context) -> None:
        self.balance += message.amount


class Story(Pages):
    """One saga, whose journal the engine writes as it handles `count` messages."""

    def __init__(self, url: str, count: int) -> None:
        driven = Driven(url, Account)
        super().__init__(driven.sagas)
        self.sagas.migrate()
        driven.run(Opened(account="A"))
        self.sagas.send_many(Booked(account="A", amount=n) for n in range(1, count))
        driven.run()
        if len(self.sagas.instances.journal(Account, "A")) != count:
            sys.exit(f"The journal does not have {count:,} entries.")
        driven.sql("ANALYZE")
        query, left = {"saga": "Account", "key": "A"}, count - 50
        while left:
            query["limit"] = min(left, 1000)
            answer = self._client.get("/api/sagas/journal", query_string=query).json
            query["after"], left = answer["next"], left - query["limit"]
        page = "/sagas/find?saga=Account&key=A"
        self.pages = {
            "A saga's page": (page, f":{count - 1}}}"),
            "Its oldest entries": (f"{page}&after={query['after']}", "Opened"),
        }


def compare(small: Pages, large: Pages, repeats: int) -> dict[str, tuple[float, float]]:
    medians = {}
    for page in small.pages:
        # In turns, so that other load on the machine falls on both alike.
        pairs = [(small.milliseconds(page), large.milliseconds(page)) for _ in range(repeats + 1)]
        at_small, at_large = map(statistics.median, zip(*pairs[1:], strict=True))
        medians[page] = at_small, at_large
    return medians


def measure(kind: type[Console | Story], sizes: tuple[int, int], noun: str, repeats: int) -> float:
    """Prints a table, and returns the worst ratio of the pages that are held to one."""
    with ExitStack() as stack:
        consoles = []
        for count in sizes:
            consoles.append(kind(stack.enter_context(fresh_database("postgresql")), count))
            stack.callback(consoles[-1].sagas.close)
        medians = compare(*consoles, repeats)
    print(f"| Page | {sizes[0]:,} {noun} | {sizes[1]:,} {noun} | Ratio |\n|---|--:|--:|--:|")
    for page, (small, large) in medians.items():
        print(f"| {page} | {small:.1f} ms | {large:.1f} ms | {large / small:.2f} |")
    print()
    return max(large / small for page, (small, large) in medians.items() if page not in COUNTING)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=1_000_000, help="timeouts at the large size")
    parser.add_argument("--repeats", type=int, default=15)
    parser.add_argument("--only", choices=("timeouts", "entries"), help="run one workload")
    options = parser.parse_args()
    if "postgresql" in missing_servers():
        sys.exit("Set SAGAS_TEST_POSTGRESQL to the URL of a local server.")
    misses = [
        f"With more {noun}, a page took over {allowed} times as long."
        for noun, kind, sizes, allowed in (
            ("timeouts", Console, (SMALL, options.count), ALLOWED_RATIO),
            ("entries", Story, (SHORT_STORY, LONG_STORY), ALLOWED_FOR_STORY),
        )
        if options.only in (None, noun) and measure(kind, sizes, noun, options.repeats) > allowed
    ]
    sys.exit(" ".join(misses) or None)


if __name__ == "__main__":
    main()
