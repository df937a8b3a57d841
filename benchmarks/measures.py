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


def _against_no_op(label: str, figure: str, target: Target, unit: str = "/s") -> Measure:
    return Measure(label, f"sagas.{figure}", f"noop.{figure}", target, unit)


def _trips(label: str, figure: str) -> Measure:
    return Measure(f"Round trips to {label}", f"trips_sagas.{figure}", None, Target(most=6), "")


def _count(label: str, figure: str, target: Target, unit: str = "") -> Measure:
    return Measure(label, figure, None, target, unit)


MS, MB, NONE = " ms", " MB", Target(most=0)

TABLES = {
    "messages": [
        _against_no_op("Drain", "drain", Target(8)),
        _against_no_op("Burst", "burst", Target(5)),
        _against_no_op("Hot key", "hot_key", Target(3)),
        _against_no_op("End to end", "end_to_end", Target(1.3)),
        _against_no_op("`send`, against `delay()`", "send", Target(0.9)),
        _against_no_op("Lateness, against an ETA task", "alert_p95_ms", Target(most=2), MS),
        _trips("start a saga", "trips_to_start"),
        _trips("complete one", "trips_to_complete"),
    ],
    "calls": [
        Measure(
            "Five calls, against a chain",
            "five_calls.five_tasks",
            "five_chained.five_tasks",
            Target(0.7),
        ),
        Measure("Against five DBOS steps", "five_calls.five_tasks", "five_dbos.five_tasks"),
        Measure(
            "Fan-out of 10,000, against 1,000", "fan_out.fan_10k", "fan_out.fan_1k", Target(0.8)
        ),
        _count("A limit's places in use", "limit.places_used_percent", Target(90), "%"),
        _count("Leases over the limit", "limit.over_limit", NONE),
        # Five turns, the four places that were taken, and four more while the saga starts.
        _count("Tasks that pass a small share", "limit.share_passed_by", Target(most=13)),
        _count("Queries for ordinary tasks", "ordinary.ordinary_task_queries", NONE),
    ],
    "flow_control": [
        Measure(
            "Statements for a place: 10,000 shares, against 100",
            "many_shares.place_statements_many",
            "many_shares.place_statements_few",
            Target(most=1),
            "",
        ),
        Measure(
            "The time for it", "many_shares.place_many_ms", "many_shares.place_few_ms", None, MS
        ),
        _count("Starts over the rate, in the busiest second", "true_rate.over_rate", NONE),
        _count("The rate in use", "true_rate.rate_used_percent", Target(90), "%"),
        _count("Starts during a back-off", "back_off.started_in_back_off", NONE),
    ],
    "following": [
        Measure("`enqueue`, against `delay()`", "no_ops.send_enqueue", "no_ops.send_delay"),
        Measure("The same, end to end", "no_ops.run_enqueue", "no_ops.run_delay"),
        _count("Tasks published twice, of 10,000", "long_queue.copies", NONE),
        Measure(
            "Idle statements behind 10,000, against 10",
            "long_queue.idle_behind_many",
            "long_queue.idle_behind_few",
            # The time that is watched may hold one search more or less.
            Target(most=1.1),
        ),
    ],
    "asking": [
        Measure("`ask`, against `delay().get()`", "ask.ask", "get.ask", Target(most=2), MS),
        _count("Unanswered of 200 concurrent `aio.ask`s", "ask_together.unanswered", NONE),
        Measure("`find`", "find_million.find", "find_few.find", Target(most=1.2), MS),
        Measure(
            "Message by lookup",
            "find_million.by_lookup",
            "find_few.by_lookup",
            Target(most=1.2),
            MS,
        ),
        Measure("Ordered, against unordered", "ordered.backlog", "unordered.backlog", Target(0.9)),
        Measure(
            "A plain saga's statements",
            "beside_features.statements",
            "without_features.statements",
            Target(most=1),
            "",
        ),
        _count("Those on these features' tables", "beside_features.optional_statements", NONE),
    ],
    "workflows": [
        Measure("Drain, against DBOS", "flow.drain", "flow_dbos.drain", Target(10)),
        Measure("Against a class saga", "flow.drain", "flow_class.drain", Target(0.7)),
        Measure("Five rows, against DBOS", "flow.five_rows", "flow_dbos.five_rows", Target(5)),
        Measure("Five calls, against DBOS", "flow.five_tasks", "flow_dbos.five_queued"),
        Measure(
            "Step 1,000, against step 10",
            "flow_long.step_1000",
            "flow_long.step_10",
            Target(most=2),
            MS,
        ),
        Measure("After a restart", "flow_long.cold_step_1000", "flow_long.cold_step_10", None, MS),
        Measure(
            "Memory: a million waiting, against 10,000",
            "flow_sleeping.sleeping_1m_mb",
            "flow_sleeping.sleeping_10k_mb",
            Target(most=1.1),
            MB,
        ),
    ],
    "handles": [
        Measure(label, f"handles_million.{figure}", f"handles_few.{figure}", Target(most=1.2), MS)
        for figure, label in {
            "get": "`get`, on a handle from `delay`",
            "get_by_key": "`get`, on a handle from a key",
            "find": "`find` for a workflow",
        }.items()
    ],
    "apps": [
        Measure(
            "Full journal, against the default",
            "journal_full.backlog",
            "journal_events.backlog",
            Target(0.85),
        ),
        Measure("A million sagas, against 10,000", "million.backlog", "ten_thousand.backlog"),
        Measure("Django writes, against tasks", "django.drain", "django_by_hand.drain"),
        Measure(
            "Trickle, against tasks",
            "session.trickle_p95_ms",
            "session_by_hand.trickle_p95_ms",
            None,
            MS,
        ),
        Measure("MariaDB, against PostgreSQL", "mariadb.backlog", "postgresql.backlog"),
        Measure("SQLite, against PostgreSQL", "sqlite.backlog", "postgresql.backlog"),
    ],
}
