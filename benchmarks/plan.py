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
NO_POLLING = {"settings": {"sagas_poll_interval": 3600}}

SUITES = {
    "comparison": [
        Case("sagas", "sagas", COMPARISON),
        Case("noop", "noop", COMPARISON, HALF),
        Case("released", "sagas", COMPARISON, released=True),
        Case("by_hand", "by_hand", COMPARISON, SHORT),
        Case("dbos", "dbos_workflows", COMPARISON, DBOS | HALF),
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
        Case("mariadb", "sagas", BACKLOG, database="mysql"),
        Case("sqlite", "sagas", BACKLOG, database="sqlite"),
    ],
    "scale": [
        Case("empty", "sagas", BACKLOG, LONG),
        Case(
            "million",
            "sagas",
            ["scale.fill", *BACKLOG],
            LONG | {"waiting": 1_000_000},
            kept="sagas_bench_million",
        ),
        Case(
            "ten_thousand",
            "sagas",
            ["scale.fill", *BACKLOG],
            LONG | {"waiting": 10_000},
            kept="sagas_bench_ten_thousand",
        ),
        Case("backlog", "sagas", [*BACKLOG, "scale.big_saga"]),
        Case("backlog_tenfold", "sagas", BACKLOG, {"invoices": 20_000}),
        *(
            Case(f"workers_{n}", "sagas", BACKLOG, {"workers": n, "processes": 1})
            for n in (1, 2, 4)
        ),
    ],
    "steady": [Case("steady", "sagas", ["steady.load"], {"settings": {"sagas_retention": 60}})],
    "footprint": [
        Case("parked_sagas", "sagas", PARKED),
        Case("parked_noop", "noop", PARKED, {"hold_etas": True}),
        Case("parked_dbos", "dbos_workflows", PARKED, DBOS),
        Case("idle", "sagas", ["trips.idle"], PROXY),
        Case("trips_sagas", "sagas", LONE, PROXY | NO_POLLING),
        Case("trips_released", "sagas", LONE, PROXY | NO_POLLING, released=True),
        Case(
            "scans",
            "sagas",
            ["scale.fill", "scale.table_scans"],
            {"waiting": 1_000_000},
            kept="sagas_bench_million",
        ),
    ],
}

RUN_ONCE = {"steady", "footprint"}
"""One is a series in itself, and the other counts things that do not depend on timing."""

HEADLINE = ["sagas", "noop", "released", "trips_sagas", "trips_released"]
"""The cases behind the page's first two tables."""

WORKLOADS = sorted(
    {name.split(".")[1] for cases in SUITES.values() for case in cases for name in case.workloads}
)
_PREPARED_BY = {"burst": "end_to_end", "backlog": "fill", "table_scans": "fill"}


def narrowed(case: Case, workload: str) -> Case | None:
    """The case with only this workload and what must run before it, or None if it has no such."""
    names = {name.split(".")[1]: name for name in case.workloads}
    if workload not in names:
        return None
    wanted = (_PREPARED_BY.get(workload), workload)
    return replace(case, workloads=[names[name] for name in wanted if name in names])
