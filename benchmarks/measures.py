"""What the performance page shows: each row's figure, what it is set against, and its target."""

from typing import NamedTuple


class Target(NamedTuple):
    least: float | None = None
    most: float | None = None

    def is_met(self, value: float) -> bool:
        return value <= self.most if self.least is None else value >= self.least

    def __str__(self) -> str:
        return f"≤{self.most:g}" if self.least is None else f"≥{self.least:g}"


class Measure(NamedTuple):
    label: str
    ours: str
    """A case and one of its figures, like "sagas.drain"."""
    other: str | None = None
    target: Target | None = None
    """For the ratio of the two, or for our figure if there is no other."""
    unit: str = "/s"


class Table(NamedTuple):
    suite: str
    measures: list[Measure]
    """Rows that have a figure in common are neighbours, so that the page gives it once."""
    sides: tuple[str, str] = ("Result", "Compared with")


MS, MB, NONE = " ms", " MB", Target(most=0)
PEERS = ("celery-sagas", "The other")


def _count(label: str, figure: str, target: Target | None = None, unit: str = "") -> Measure:
    return Measure(label, figure, None, target, unit)


def _five_calls(prefix: str, *, with_dbos: bool = True, **targets: Target) -> list[Measure]:
    """`targets` are named like "inline_cold", and the one against DBOS is "dbos"."""

    def against_chain(way: str, figure: str) -> Measure:
        return Measure(
            f"{figure.capitalize()}: {way} calls, against a chain",
            f"{prefix}{way}.{figure}",
            f"{prefix}chain.{figure}",
            targets.get(f"{way}_{figure}"),
            MS if figure == "alone" else "/s",
        )

    label, sides = "Warm: inline calls, against DBOS steps", ("inline", "dbos")
    against_dbos = Measure(label, *(f"{prefix}{x}.warm" for x in sides), targets.get("dbos"))
    return [
        *([against_dbos] if with_dbos else []),
        *(
            against_chain(way, figure)
            for figure in ("warm", "alone", "cold")
            for way in ("inline", "ordinary")
        ),
    ]


def _against_peers(
    label: str, figure: str, prefix: str = "live_", target: Target | None = None
) -> list[Measure]:
    peers = {"noop": "empty tasks", "by_hand": "hand-written tasks", "dbos": "DBOS"}
    return [
        Measure(
            f"{label}, against {name}",
            f"{prefix}sagas.{figure}",
            f"{prefix}{peer}.{figure}",
            target if peer == "noop" else None,
        )
        for peer, name in peers.items()
    ]


def _growth(label: str, case: str, figure: str, most: float | None, unit: str = MS) -> Measure:
    target = Target(most=most) if most else None
    return Measure(label, f"{case}_million.{figure}", f"{case}_few.{figure}", target, unit)


def _soak(label: str, figure: str, unit: str) -> Measure:
    return Measure(label, f"soak_hour.last_{figure}", f"soak_hour.first_{figure}", None, unit)


_CALLS = [
    *_five_calls(
        "",
        dbos=Target(0.75),
        inline_cold=Target(0.7),
        inline_warm=Target(1),
        inline_alone=Target(most=3.5),
        ordinary_cold=Target(0.41),
        ordinary_warm=Target(0.41),
        ordinary_alone=Target(most=5),
    ),
    Measure("Cold: ordinary calls, against DBOS's queue", "ordinary.cold", "dbos.five_queued"),
]
_BACKLOG = [
    Measure("`send`, against `delay()`", "sagas.send", "noop.send", Target(1)),
    *_against_peers("Draining with a saga class", "drain", "", Target(4.5)),
    Measure("Draining with a workflow, against DBOS", "flow.drain", "dbos.drain"),
    Measure("Draining with a workflow, against a saga class", "flow.drain", "sagas.drain"),
]
_MESSAGES = [
    *_against_peers("End to end", "end_to_end"),
    *_against_peers("Timeouts due at once", "burst"),
    *_against_peers("One busy saga", "hot_key"),
    Measure(
        "Lateness, against a task with an `eta`",
        "live_sagas.alert_p95_ms",
        "live_noop.alert_p95_ms",
        unit=MS,
    ),
]
_QUERIES = [
    _count("Round trips to start a saga", "plain.trips_to_start", Target(most=6)),
    _count("Round trips to complete a saga", "plain.trips_to_complete", Target(most=6)),
    Measure(
        "Statements for one invoice: in an app with `ask` and lookups, against one without",
        "beside_features.statements",
        "plain.statements",
        Target(most=1),
        "",
    ),
    _count(
        "Of those, statements on the tables for `ask` and lookups",
        "beside_features.optional_statements",
        NONE,
    ),
    _count("Unanswered, of 200 `aio.ask` calls made at once", "ask_together.unanswered", NONE),
]
_WORKFLOWS = [
    Measure(
        "Five steps that write a row, against DBOS", "flow_rows.five_rows", "dbos_rows.five_rows"
    ),
    Measure(
        "Step 1,000, against step 10",
        "flow_long.step_1000",
        "flow_long.step_10",
        Target(most=2),
        MS,
    ),
    Measure(
        "The same two steps, after a restart",
        "flow_long.cold_step_1000",
        "flow_long.cold_step_10",
        unit=MS,
    ),
]
_LIMITS = [
    Measure(
        "A fan-out of 2,000 calls, against 200", "fan_out.fan_many", "fan_out.fan_few", Target(0.8)
    ),
    _count("How much of a limit is in use", "limit.places_used_percent", Target(90), "%"),
    _count("Tasks running over the limit", "limit.over_limit", NONE),
    # Five turns, the four places that were taken, and four more while the saga starts.
    _count(
        "A large tenant's tasks that start while a small tenant waits",
        "limit.share_passed_by",
        Target(most=13),
    ),
]
_FLOW_CONTROL = [
    Measure(
        "Statements to choose the next task: 10,000 tenants, against 100",
        "many_shares.place_statements_many",
        "many_shares.place_statements_few",
        Target(most=1),
        "",
    ),
    Measure(
        "Time to choose the next task: 10,000 tenants, against 100",
        "many_shares.place_many_ms",
        "many_shares.place_few_ms",
        unit=MS,
    ),
    _count("Tasks started over the rate, in the busiest second", "true_rate.over_rate", NONE),
    _count("How much of the rate is in use", "true_rate.rate_used_percent", Target(90), "%"),
    _count("Tasks started during a back-off", "back_off.started_in_back_off", NONE),
]
_FOLLOWING = [
    Measure("Sending: `enqueue`, against `delay()`", "no_ops.send_enqueue", "no_ops.send_delay"),
    Measure("End to end: `enqueue`, against `delay()`", "no_ops.run_enqueue", "no_ops.run_delay"),
    _count("Tasks published twice, of 2,000", "long_queue.copies", NONE),
    Measure(
        "An idle worker's statements: 2,000 tasks queued, against 10",
        "long_queue.idle_behind_many",
        "long_queue.idle_behind_few",
        # The time that is watched may hold one search more or less.
        Target(most=1.1),
    ),
    _count("Queries for tasks sent with `delay()`", "uncalled.ordinary_task_queries", NONE),
]
_GROWTH = [
    _growth("Messages that start or wake a workflow", "sleeping", "backlog", None, "/s"),
    _growth("The worker's memory", "sleeping", "memory_mb", 1.1, MB),
    _growth("`find` for a saga class", "find", "find", 1.2),
    _growth("A message that finds its saga by a lookup", "find", "by_lookup", 1.2),
    _growth("`find` for a workflow", "handles", "find", 1.2),
    _growth("`get`, on a handle from `delay`", "handles", "get", 1.2),
    _growth("`get`, on a handle from a key", "handles", "get_by_key", 1.2),
]
_OPTIONS = [
    Measure(
        "The default, against `ordered=False`", "defaults.backlog", "unordered.backlog", Target(0.9)
    ),
    Measure("A full journal, against the default", "journal_full.backlog", "defaults.backlog"),
    Measure("MariaDB, against PostgreSQL", "mariadb.backlog", "defaults.backlog"),
    Measure("SQLite, against PostgreSQL", "sqlite.backlog", "defaults.backlog"),
]
_APPS = [
    Measure("Draining a backlog, with Django", "django.drain", "django_by_hand.drain"),
    Measure(
        "Delay in a trickle, with SQLAlchemy",
        "session.trickle_p95_ms",
        "session_by_hand.trickle_p95_ms",
        unit=MS,
    ),
]
_SOAK = [
    _soak("From the start to the third call, median", "calls_p50_ms", MS),
    _soak("From the start to the third call, 99th percentile", "calls_p99_ms", MS),
    _soak("A timeout's lateness, median", "late_p50_ms", MS),
    _soak("A timeout's lateness, 99th percentile", "late_p99_ms", MS),
    _soak("The worker's memory", "memory_mb", MB),
    _soak("All tables", "all_mb", MB),
    *(
        _soak(f"`celery_sagas_{table}`", f"{table}_mb", MB)
        for table in ("sagas", "events", "calls", "tasks", "receipts", "timeouts", "messages")
    ),
]
_SOAK_TOTALS = [
    _count("Workflows started, all of which completed", "soak_hour.completed"),
    _count("Tasks that ran a second time", "soak_hour.tasks_repeated"),
    _count("Growth of the tables, for each workflow", "soak_hour.growth_kb", unit=" kB"),
    _count("Times that autovacuum cleaned a table", "soak_hour.autovacuums"),
]
_ASK = Measure("`ask`, against `delay().get()`", "ask.ask", "chain.ask", Target(most=3), MS)

TABLES = {
    "calls": Table("calls", _CALLS, PEERS),
    "slow_tasks": Table("slow_tasks", _five_calls("slow_"), PEERS),
    "rabbitmq": Table("rabbitmq", _five_calls("rabbitmq_", with_dbos=False), PEERS),
    "asking": Table("calls", [_ASK], ("celery-sagas", "Plain Celery")),
    "backlog": Table("calls", _BACKLOG, PEERS),
    "messages": Table("messages", _MESSAGES, PEERS),
    "apps": Table("apps", _APPS, ("celery-sagas", "Hand-written tasks")),
    "soak": Table("soak", _SOAK, ("Last five minutes", "First five minutes")),
    "soak_totals": Table("soak", _SOAK_TOTALS),
    "growth": Table("growth", _GROWTH, ("Among a million", "Among 10,000")),
    "workflows": Table("workflows", _WORKFLOWS),
    "options": Table("options", _OPTIONS),
    "limits": Table("limits", _LIMITS),
    "flow_control": Table("flow_control", _FLOW_CONTROL),
    "following": Table("following", _FOLLOWING),
    "queries": Table("messages", _QUERIES),
}

HEADLINE_COLUMNS = ["celery-sagas", "Plain Celery", "Celery and SQLAlchemy by hand", "DBOS"]
HEADLINE = [
    # A row's label, its figure, its unit, and the case for each column.
    ("Workflows of five inline calls", "warm", "/s", ["inline", "chain", None, "dbos"]),
    ("Workflows of five ordinary calls", "warm", "/s", ["ordinary", "chain", None, None]),
    ("One workflow of five inline calls", "alone", MS, ["inline", "chain", None, None]),
    ("One workflow of five ordinary calls", "alone", MS, ["ordinary", "chain", None, None]),
    ("Messages from a backlog", "drain", "/s", ["sagas", "noop", "by_hand", "dbos"]),
    (
        "Timeouts due at once",
        "burst",
        "/s",
        ["live_sagas", "live_noop", "live_by_hand", "live_dbos"],
    ),
]
