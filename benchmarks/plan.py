"""The suites, most important first. A suite's cases take turns, once for each repeat."""

from dataclasses import replace

from benchmarks.runner import Case

FIVE_CALLS = ["steps.cold", "steps.warm", "steps.alone"]
WARM, FIVE_ROWS, ASK = ["steps.warm"], ["steps.five_rows"], ["asking.one_at_a_time"]
DRAIN = ["comparison.drain"]
RATES = ["comparison.end_to_end", "comparison.burst", "comparison.hot_key"]
LATENESS = ["comparison.lateness"]
TRICKLE = ["comparison.slow_senders"]
BACKLOG = ["scale.backlog"]
PARKED = ["comparison.parked"]
LONE = ["trips.lone_message"]
JOURNAL = [*BACKLOG, "scale.journal_bodies"]
LOOKUPS = ["asking.fill", "asking.lookups"]
HANDLES = ["asking.fill_workflows", "asking.handles"]
SLEEPING = ["scale.fill", "flows.among_waiting"]

# Two processes, as Celery's pool has.
DBOS = {"workers": 2}
INLINE = {"inline": True}
FEWER = {"workflows": 100, "alone": 20}
SLOW_TASKS = {"task_seconds": 0.02, "workflows": 40, "alone": 10}
ROW = {"effect": "row"}
# Per-message contenders reach their steady rate at once, so a short backlog measures them as well.
HALF = {"invoices": 1000}
SHORT = {"invoices": 500}
SHORTEST = {"invoices": 200, "orders": 100}
# A ratio near 1 shows only in a run that is long beside the machine's own swings.
LONG = {"invoices": 5000}
UNBATCHED = {"settings": {"sagas_batch_size": 1}}
PROXY = {"proxy": True}
COUNTED = PROXY | {"settings": {"sagas_poll_interval": 3600}}
SHORT_LEASE = {"settings": {"sagas_call_lease": 2}, "patience": 600}
MILLION, FEW = {"waiting": 1_000_000}, {"waiting": 10_000}

SUITES = {
    "calls": [
        Case("inline", "five_calls", FIVE_CALLS, INLINE),
        Case("chain", "result_backend", FIVE_CALLS + ASK),
        Case("ordinary", "five_calls", FIVE_CALLS),
        Case("ask", "asking", ASK),
        Case("dbos", "dbos_workflows", [*WARM, "steps.five_queued", *DRAIN], DBOS | SHORT),
        Case("flow", "workflows", DRAIN, HALF),
        Case("sagas", "sagas", DRAIN),
        Case("noop", "noop", DRAIN, HALF),
        Case("by_hand", "by_hand", DRAIN, SHORT),
    ],
    "slow_tasks": [
        Case("slow_inline", "five_calls", FIVE_CALLS, SLOW_TASKS | INLINE),
        Case("slow_chain", "result_backend", FIVE_CALLS, SLOW_TASKS),
        Case("slow_ordinary", "five_calls", FIVE_CALLS, SLOW_TASKS),
        Case("slow_dbos", "dbos_workflows", WARM, SLOW_TASKS | DBOS),
    ],
    "rabbitmq": [
        Case("rabbitmq_inline", "five_calls", FIVE_CALLS, FEWER | INLINE, broker="rabbitmq"),
        Case("rabbitmq_chain", "result_backend", FIVE_CALLS, FEWER, broker="rabbitmq"),
        Case("rabbitmq_ordinary", "five_calls", FIVE_CALLS, FEWER, broker="rabbitmq"),
    ],
    "messages": [
        Case("live_sagas", "sagas", RATES + LATENESS, HALF),
        Case("live_noop", "noop", RATES + LATENESS, SHORT),
        Case("live_by_hand", "by_hand", RATES, SHORTEST),
        Case("live_dbos", "dbos_workflows", RATES, DBOS | SHORTEST | {"orders": 50}),
        Case("plain", "sagas", LONE, COUNTED, once=True),
        Case("beside_features", "asking", [*LONE, "trips.lone_ask"], COUNTED, once=True),
        Case("ask_together", "asking", ["asking.together"], {"pool": 5}, once=True),
    ],
    "workflows": [
        # With one process, an instance that has had an input is certain to be in its cache.
        Case("flow_long", "workflows", ["flows.late_steps"], {"processes": 1}),
        Case("flow_rows", "workflows", FIVE_ROWS),
        Case("dbos_rows", "dbos_workflows", FIVE_ROWS, DBOS | FEWER),
    ],
    "limits": [
        Case("fan_out", "calls", ["limits.fan_out"], {"patience": 600}),
        Case("limit", "calls", ["limits.saturated", "limits.shares"], {"processes": 8}),
    ],
    "flow_control": [
        Case("many_shares", "flow_control", ["flow_control.many_shares"], PROXY),
        Case("true_rate", "flow_control", ["flow_control.true_rate"]),
        Case("back_off", "flow_control", ["flow_control.back_off"], once=True),
    ],
    "following": [
        Case("no_ops", "following", ["following.no_ops"]),
        Case("long_queue", "following", ["following.long_queue"], PROXY | SHORT_LEASE, once=True),
        Case("uncalled", "calls", ["trips.ordinary_tasks"], COUNTED, once=True),
    ],
    "growth": [
        Case("sleeping_million", "workflows", SLEEPING, MILLION, kept=True),
        Case("sleeping_few", "workflows", SLEEPING, FEW, kept=True),
        Case("find_million", "asking", LOOKUPS, MILLION, kept=True),
        Case("find_few", "asking", LOOKUPS, FEW, kept=True),
        Case("handles_million", "handles", HANDLES, MILLION, kept=True),
        Case("handles_few", "handles", HANDLES, FEW, kept=True),
    ],
    "options": [
        Case("unordered", "sagas", BACKLOG, LONG | {"keywords": {"ordered": False}}),
        Case("defaults", "sagas", JOURNAL, LONG),
        Case("journal_full", "sagas", JOURNAL, LONG | {"settings": {"sagas_journal": "full"}}),
        Case("mariadb", "sagas", BACKLOG, database="mysql"),
        Case("sqlite", "sagas", BACKLOG, database="sqlite"),
    ],
    "apps": [
        Case("django", "django_sagas", DRAIN, ROW | HALF),
        Case("django_by_hand", "django_by_hand", DRAIN, ROW | SHORT),
        Case("session", "sagas", TRICKLE, ROW),
        Case("session_by_hand", "by_hand", TRICKLE, ROW),
    ],
    "soak": [Case("soak_hour", "soak", ["scale.fill", "soak.steady_load"], MILLION, once=True)],
    "probes": [
        Case("reports", "sagas", BACKLOG, {"settings": {"sagas_report_timeouts": True}}),
        Case("contended", "sagas", BACKLOG, {"effect": "counter"} | SHORT),
        Case("contended_unbatched", "sagas", BACKLOG, {"effect": "counter"} | SHORT | UNBATCHED),
        Case("slow_handlers", "sagas", ["scale.slow_handlers"], {"processes": 4}),
        Case("scans", "sagas", ["scale.fill", "scale.table_scans"], MILLION, once=True),
        Case("big_saga", "sagas", ["scale.big_saga"]),
        *(
            Case(f"workers_{n}", "sagas", BACKLOG, {"workers": n, "processes": 1})
            for n in (1, 2, 4)
        ),
        Case("parked_sagas", "sagas", PARKED, once=True),
        Case("parked_noop", "noop", PARKED, {"hold_etas": True}, once=True),
        Case("parked_dbos", "dbos_workflows", PARKED, DBOS, once=True),
        Case("idle", "sagas", ["trips.idle"], PROXY, once=True),
    ],
}

ONLY_BY_NAME = {"soak", "probes"}
"""The soak takes an hour. The probes help to find a cause, and the page does not show them."""

WORKLOADS = sorted(
    {name.split(".")[1] for cases in SUITES.values() for case in cases for name in case.workloads}
)
_PREPARED_BY = {
    "burst": "end_to_end",
    "among_waiting": "fill",
    "steady_load": "fill",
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
