"""The suites, most important first. A suite's cases take turns, once for each repeat."""

from dataclasses import replace

from benchmarks.runner import Case

DRAIN = ["comparison.drain"]
COMPARISON = [
    f"comparison.{name}" for name in ("drain", "end_to_end", "burst", "lateness", "hot_key")
]
TRICKLE = ["comparison.slow_senders"]
BACKLOG = ["scale.backlog"]
PARKED = ["comparison.parked"]
LONE = ["trips.lone_message"]

# Two processes, as Celery's pool has.
DBOS = {"workers": 2}
ROW = {"effect": "row"}
# Per-message contenders reach their steady rate at once, so a short backlog measures them as well.
HALF = {"invoices": 1000}
SHORT = {"invoices": 500}
LONG = {"invoices": 5000}
UNBATCHED = {"settings": {"sagas_batch_size": 1}}
PROXY = {"proxy": True}
COUNTED = PROXY | {"settings": {"sagas_poll_interval": 3600}}
SHORT_LEASE = {"settings": {"sagas_call_lease": 2}, "patience": 600}
# A ratio near 1 shows only in a run that is long beside the machine's own swings.
LONGEST = {"invoices": 10_000}
MILLION, KEPT = {"waiting": 1_000_000}, "sagas_bench_million"
FIVE_TASKS, FIVE_ROWS = "steps.five_tasks", "steps.five_rows"
JOURNAL = [*BACKLOG, "scale.journal_bodies"]
LOOKUPS = ["asking.fill", "asking.lookups"]
HANDLES = ["asking.fill_workflows", "asking.handles"]

SUITES = {
    "comparison": [
        Case("sagas", "sagas", COMPARISON),
        Case("noop", "noop", COMPARISON, HALF),
        Case("released", "sagas", COMPARISON, released=True),
        Case("by_hand", "by_hand", COMPARISON, SHORT),
        Case("dbos", "dbos_workflows", COMPARISON, DBOS | HALF),
        Case("trips_sagas", "sagas", LONE, COUNTED, once=True),
        Case("trips_released", "sagas", LONE, COUNTED, released=True, once=True),
    ],
    "calls": [
        Case("five_calls", "calls", [FIVE_TASKS]),
        Case("five_chained", "result_backend", [FIVE_TASKS]),
        Case("five_dbos", "dbos_workflows", [FIVE_TASKS], DBOS),
        Case("fan_out", "calls", ["limits.fan_out"], {"patience": 600}),
        Case("limit", "calls", ["limits.saturated", "limits.shares"], {"processes": 8}),
        Case("ordinary", "calls", ["trips.ordinary_tasks"], COUNTED, once=True),
    ],
    "flow_control": [
        Case("many_shares", "flow_control", ["flow_control.many_shares"], PROXY, once=True),
        Case("true_rate", "flow_control", ["flow_control.true_rate"], once=True),
        Case("back_off", "flow_control", ["flow_control.back_off"], once=True),
    ],
    "following": [
        Case("no_ops", "following", ["following.no_ops"]),
        Case("long_queue", "following", ["following.long_queue"], PROXY | SHORT_LEASE, once=True),
    ],
    "asking": [
        Case("ask", "asking", ["asking.one_at_a_time"]),
        Case("get", "result_backend", ["asking.one_at_a_time"]),
        Case("ask_together", "asking", ["asking.together"], {"pool": 5}),
        Case("find_million", "asking", LOOKUPS, MILLION, kept="sagas_bench_find"),
        Case("find_few", "asking", LOOKUPS, {"waiting": 10_000}),
        Case("ordered", "sagas", BACKLOG, LONGEST),
        Case("unordered", "sagas", BACKLOG, LONGEST | {"keywords": {"ordered": False}}),
        Case("beside_features", "asking", [*LONE, "trips.lone_ask"], COUNTED, once=True),
        Case("without_features", "sagas", LONE, COUNTED, once=True),
    ],
    "workflows": [
        Case("flow", "workflows", [*DRAIN, FIVE_ROWS, FIVE_TASKS]),
        Case("flow_class", "sagas", DRAIN),
        Case("flow_dbos", "dbos_workflows", [*DRAIN, FIVE_ROWS, "steps.five_queued"], DBOS | HALF),
        # With one process, an instance that has had an input is certain to be in its cache.
        Case("flow_long", "workflows", ["flows.late_steps"], {"processes": 1}),
        Case("flow_sleeping", "workflows", ["flows.sleeping"], once=True),
    ],
    "handles": [
        Case("handles_million", "handles", HANDLES, MILLION, kept="sagas_bench_handles"),
        Case("handles_few", "handles", HANDLES, {"waiting": 10_000}),
    ],
    "journal": [
        Case("journal_full", "sagas", JOURNAL, LONGEST | {"settings": {"sagas_journal": "full"}}),
        Case("journal_events", "sagas", JOURNAL, LONGEST),
    ],
    "apps": [
        Case("session", "sagas", DRAIN + TRICKLE, ROW),
        Case("session_by_hand", "by_hand", DRAIN + TRICKLE, ROW | SHORT),
        Case("django", "django_sagas", DRAIN, ROW),
        Case("django_by_hand", "django_by_hand", DRAIN, ROW | SHORT),
        Case("rabbitmq", "sagas", DRAIN, broker="rabbitmq"),
        Case("rabbitmq_noop", "noop", DRAIN, SHORT, broker="rabbitmq"),
        Case("reports", "sagas", BACKLOG, {"settings": {"sagas_report_timeouts": True}}),
        Case("contended", "sagas", BACKLOG, {"effect": "counter"} | SHORT),
        Case("contended_unbatched", "sagas", BACKLOG, {"effect": "counter"} | SHORT | UNBATCHED),
        Case("slow_handlers", "sagas", ["scale.slow_handlers"], {"processes": 4}),
        Case("postgresql", "sagas", BACKLOG),
        Case("mariadb", "sagas", BACKLOG, database="mysql"),
        Case("sqlite", "sagas", BACKLOG, database="sqlite"),
    ],
    "scale": [
        Case("million", "sagas", ["scale.fill", *BACKLOG], LONG | MILLION, kept=KEPT),
        Case("ten_thousand", "sagas", ["scale.fill", *BACKLOG], LONG | {"waiting": 10_000}),
        Case("scans", "sagas", ["scale.fill", "scale.table_scans"], MILLION, kept=KEPT, once=True),
        Case("backlog", "sagas", [*BACKLOG, "scale.big_saga"]),
        Case("backlog_tenfold", "sagas", BACKLOG, {"invoices": 20_000}),
        *(
            Case(f"workers_{n}", "sagas", BACKLOG, {"workers": n, "processes": 1})
            for n in (1, 2, 4)
        ),
    ],
    "footprint": [
        Case("parked_sagas", "sagas", PARKED, once=True),
        Case("parked_noop", "noop", PARKED, {"hold_etas": True}, once=True),
        Case("parked_dbos", "dbos_workflows", PARKED, DBOS, once=True),
        Case("idle", "sagas", ["trips.idle"], PROXY, once=True),
    ],
    "steady": [
        Case("steady", "sagas", ["steady.load"], {"settings": {"sagas_retention": 60}}, once=True)
    ],
}

ONLY_BY_NAME = {"footprint", "steady"}
"""They are long, and the page shows neither. The second also needs autovacuum."""

HEADLINE = ["sagas", "noop", "released", "trips_sagas", "trips_released"]
"""The cases behind the page's first table."""

WORKLOADS = sorted(
    {name.split(".")[1] for cases in SUITES.values() for case in cases for name in case.workloads}
)
_PREPARED_BY = {
    "burst": "end_to_end",
    "backlog": "fill",
    "table_scans": "fill",
    "lookups": "fill",
    "handles": "fill_workflows",
    "journal_bodies": "backlog",
}


def narrowed(case: Case, workload: str) -> Case | None:
    """The case with only this workload and what must run before it, or None if it has no such."""
    names = {name.split(".")[1]: name for name in case.workloads}
    if workload not in names:
        return None
    wanted = (_PREPARED_BY.get(workload), workload)
    return replace(case, workloads=[names[name] for name in wanted if name in names])
