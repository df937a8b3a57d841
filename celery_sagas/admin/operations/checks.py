"""Whether this code, its database and its broker are fit to run together."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import timedelta
from typing import TYPE_CHECKING, Any, Literal

from celery_sagas.admin.operations.stranded import stranded, undeclared
from celery_sagas.admin.operations.unserved import unserved_endpoints
from celery_sagas.api.errors import BrokerUnavailable, SchemaError
from celery_sagas.api.times import utc_now
from celery_sagas.broker.clocks import worker_clocks
from celery_sagas.calls.search import CallCensus
from celery_sagas.engine.recovery import summary
from celery_sagas.instances.replaying import replay_all
from celery_sagas.lookups.indexing import not_indexed
from celery_sagas.lookups.statements import LookupRows
from celery_sagas.operations.times import format_duration
from celery_sagas.store import schema

if TYPE_CHECKING:
    from celery_sagas.endpoint import Sagas

Level = Literal["ok", "warning", "error"]
_Results = Iterator[tuple[Level, str]]

# Well above what a slow round trip adds to the measurement.
_TOLERATED_SKEW = timedelta(seconds=5)

# A Celery setting, when its value is a risk, and what then happens.
_RISKS: tuple[tuple[str, Callable[[Any], object], Level, str], ...] = (
    (
        "accept_content",
        lambda types: not {"json", "application/json"} & set(types),
        "warning",
        'Messages from other endpoints and the outcomes of ctx.call would fail. Add "json".',
    ),
    (
        "task_always_eager",
        bool,
        "warning",
        "It is for tests: the app's tasks run in the caller, but sagas still need a worker.",
    ),
    (
        "task_default_delivery_mode",
        lambda mode: mode in (1, "transient"),
        "warning",
        "A broker restart loses the tasks that sagas enqueue.",
    ),
    (
        "worker_eta_task_limit",
        bool,
        "warning",
        "A worker that holds this many ETA tasks takes no more work, so timeouts fire late.",
    ),
    (
        "broker_connection_retry",
        lambda retry: retry is False,
        "warning",
        "Workers exit when the broker restarts, and no timeout fires until they are back.",
    ),
)


@dataclass(frozen=True)
class Finding:
    check: str
    level: Level
    message: str


def run_checks(sagas: Sagas) -> list[Finding]:
    """A check that needs the database or the broker is left out when that one has failed."""
    findings: list[Finding] = []

    def passes(check: str, results: _Results, fine: str) -> bool:
        found = [Finding(check, *result) for result in results]
        findings.extend(found or [Finding(check, "ok", fine)])
        return not any(finding.level == "error" for finding in found)

    passes("settings", _settings(sagas), "Nothing risky is set.")
    database = passes(
        "database", _database(sagas), f"The tables are at revision {schema.REVISION}."
    )
    broker = passes("broker", _broker(sagas), "It takes connections.")
    if database:
        skews = _skews(sagas, ask_workers=broker)
        compared = f"Workers that answered: {len(skews) - 1}."
        passes("clocks", _clocks(skews), f"None differs from the database's. {compared}")
        findings.append(Finding("transactions", "ok", _protection(sagas)))
        passes("stored types", _stored(sagas), "This code knows them all.")
        findings.extend(Finding("endpoints", *result) for result in _endpoints(sagas))
        findings.extend(Finding("calls", *result) for result in _calls(sagas))
        if any(saga.lookups for saga in sagas._parts.registry.sagas):
            passes("lookups", _lookups(sagas), "Every live saga is indexed.")
        if sagas._parts.registry.workflows:
            findings.extend(Finding("workflows", *result) for result in _workflows(sagas))
    return findings


def _settings(sagas: Sagas) -> _Results:
    conf, settings = sagas.app.conf, sagas.settings
    for name, is_risky, level, consequence in _RISKS:
        if is_risky(value := conf.get(name)):
            yield level, f"{name} is {value!r}. {consequence}"
    visibility = (conf.broker_transport_options or {}).get("visibility_timeout")
    if visibility is not None and float(visibility) <= settings.eta_horizon:
        yield (
            "warning",
            (
                f"visibility_timeout ({visibility}) is within sagas_eta_horizon, so wake-ups are "
                "delivered again and again. Raise it."
            ),
        )
    if settings.shorten:
        yield "warning", f"sagas_shorten makes these due early: {', '.join(settings.shorten)}."
    if not (sagas._parts.registry.sagas or sagas._parts.registry.handlers):
        yield "warning", "No saga or handler is registered. List their modules in sagas_modules."


def _database(sagas: Sagas) -> _Results:
    try:
        schema.check(sagas._parts.runtime.database)
    except SchemaError as error:
        yield "error", str(error)
    except Exception as error:  # Each driver and framework has its own classes.
        yield "error", f"It cannot be used: {summary(error)}"


def _protection(sagas: Sagas) -> str:
    """Seal a transaction as a worker would, and say what that came to on this server."""
    runtime = sagas._parts.runtime
    # As in a worker, this is not the first use, whose look at the tables would rule XA out.
    nested = runtime.database.is_nested()
    with runtime.transaction() as store, store.sql.sealed(nested=nested):
        return store.sql.protection


def _broker(sagas: Sagas) -> _Results:
    with sagas.app.connection_for_write() as connection:
        if connection.transport_cls == "memory":
            yield "warning", "memory:// does not reach other processes."
    try:
        sagas._parts.runtime.publisher.connect()
    except BrokerUnavailable as error:
        yield "error", str(error)


def _skews(sagas: Sagas, *, ask_workers: bool) -> dict[str, timedelta]:
    with sagas._parts.runtime.connect() as store:
        ours = utc_now() - store.now()
    skews = {"this machine": ours}
    if ask_workers:
        skews.update({name: ours + ahead for name, ahead in worker_clocks(sagas.app).items()})
    return skews


def _clocks(skews: dict[str, timedelta]) -> _Results:
    for name, skew in skews.items():
        if abs(skew) > _TOLERATED_SKEW:
            size = format_duration(timedelta(seconds=round(abs(skew.total_seconds()))))
            side = "ahead of" if skew > timedelta(0) else "behind"
            yield (
                "warning",
                (
                    f"The clock of {name} is {size} {side} the database's. Timeouts follow the "
                    "database, but datetime.now() there does not: check its time service."
                ),
            )


def _stored(sagas: Sagas) -> _Results:
    with sagas._parts.runtime.connect() as store:
        problems = list(stranded(store, sagas._parts.registry))
        doubts = list(undeclared(store, sagas._parts.registry))
    yield from (("error", problem) for problem in problems)
    yield from (("warning", doubt) for doubt in doubts)


def _endpoints(sagas: Sagas) -> _Results:
    with sagas._parts.runtime.connect() as store:
        found = list(unserved_endpoints(store.sql, sagas.settings.endpoint, store.now()))
    yield from (("warning", each) for each in found)


def _calls(sagas: Sagas) -> _Results:
    with sagas._parts.runtime.connect() as store:
        waiting = CallCensus(store.sql).waiting_by_limit()
    for name, count in waiting:
        if name not in sagas.settings.limits:
            yield (
                "warning",
                (
                    f'sagas_limits has no "{name}", so the tasks that wait for it cannot start: '
                    f"{count:,}. Put the limit back, or end them with sagas calls fail."
                ),
            )
    yield "ok", _leases(sagas)


def _leases(sagas: Sagas) -> str:
    if (queues := sagas.settings.leased_queues) is None:
        return "A task that the broker loses is published again, if its workers take leases."
    listed = ", ".join(queues) or "no queue"
    return f"A task that the broker loses is published again only on: {listed}."


def _lookups(sagas: Sagas) -> _Results:
    with sagas._parts.runtime.connect() as store:
        for saga in sagas._parts.registry.sagas:
            for field in saga.lookups:
                if LookupRows(store.sql).has_unindexed(saga.names, field):
                    yield "warning", not_indexed(saga, field)


def _workflows(sagas: Sagas) -> _Results:
    with sagas._parts.runtime.connect() as store:
        results = list(replay_all(store, sagas._parts.registry))
    yield from results
