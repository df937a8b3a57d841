"""The ``sagas_*`` settings and their checks."""

from collections.abc import Mapping
from datetime import datetime, timedelta
from pkgutil import resolve_name
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from celery_sagas.api.calls import Limit
from celery_sagas.api.errors import ConfigurationError, suggestion
from celery_sagas.api.limits import check_endpoint
from celery_sagas.api.times import When, resolve

PREFIX = "sagas_"


def _seconds(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("give seconds or a timedelta")
    return value.total_seconds() if isinstance(value, timedelta) else value


def _several(value: Any) -> Any:
    return (value,) if isinstance(value, str | int | float | timedelta | type) else value or ()


def _by_name(value: Any) -> Any:
    """Let a message class stand for its stored name."""
    if not isinstance(value, Mapping):
        return value or {}
    return {getattr(key, "__stored_names__", (key,))[0]: item for key, item in value.items()}


def _imported(value: Any) -> Any:
    """Let a dotted path stand for a class, which a settings module may be unable to import."""
    try:
        return resolve_name(value) if isinstance(value, str) else value
    except (ImportError, AttributeError) as error:
        raise ValueError(error) from None


_Seconds = Annotated[float, Field(ge=0, le=100 * 365 * 86_400), BeforeValidator(_seconds)]
_Positive = Annotated[_Seconds, Field(gt=0)]
_Endpoint = Annotated[str, AfterValidator(check_endpoint)]
_Name = Annotated[str, Field(min_length=1, max_length=255)]
_Names = Annotated[tuple[_Name, ...], BeforeValidator(_several)]
_ErrorClass = Annotated[type[Exception], BeforeValidator(_imported)]
_Endpoints = Annotated[tuple[_Endpoint, ...], BeforeValidator(_several)]


class Settings(BaseModel):
    """Give these settings in your Celery configuration. Each field here is ``sagas_<field>``.

    Under the namespace ``CELERY``, as in Django, write ``CELERY_SAGAS_<FIELD>``. Durations are
    seconds or a ``timedelta``. An unknown ``sagas_*`` key or a bad value stops a worker at
    start-up.
    """

    model_config = ConfigDict(frozen=True, extra="forbid", hide_input_in_errors=True)

    # This service's name, by default the app's. Its queues are `<endpoint>` and
    # `<endpoint>.SagaTimeouts`.
    endpoint: _Endpoint
    # The database's SQLAlchemy URL. Django and Flask-SQLAlchemy need none. Its password is never
    # shown.
    database_url: Any = Field(default=None, repr=False)
    # Which of Django's databases holds the sagas.
    database_alias: _Name = "default"
    # Modules whose sagas and workflows are registered.
    modules: _Names = ()
    # Maps a message's name to the list of endpoints that it is sent to.
    routes: Annotated[dict[_Name, _Endpoints], BeforeValidator(_by_name)] = {}
    # The headers that are copied from a message to the messages that its handler sends.
    propagate_headers: _Names = ()
    # Whether to report each change to a timeout on the broker, for a monitor to read.
    report_timeouts: bool = False
    # The queue that those reports go to.
    report_queue: _Name = "Particular.ServiceControl"
    # Which messages Flower is told of: "failed", "all" or "none".
    task_events: Literal["none", "failed", "all"] = "failed"
    # A broker queue that also gets each failed message.
    error_queue: _Name | None = None
    # Whether a worker with `-Q <endpoint>.SagaTimeouts` serves only that queue of operators'
    # requests, and leaves the sagas to other workers.
    satellite_only: bool = False
    # How often a handler that raises is retried at once, in each round of attempts.
    immediate_retries: int = Field(default=2, ge=0, le=1000)
    # The wait before each further round of attempts. After the last, the message goes to the failed
    # list.
    retry_delays: Annotated[tuple[_Seconds, ...], BeforeValidator(_several)] = (10, 20, 30)
    # Exception classes, or their dotted paths, that send a message to the failed list with no
    # retries.
    unrecoverable: Annotated[tuple[_ErrorClass, ...], BeforeValidator(_several)] = ()
    # How long one attempt of a handler may take, or None for no limit.
    handler_time_limit: _Positive | None = 600
    # How long before a timeout is due a Celery ETA message is published, to wake a worker on time.
    eta_horizon: _Seconds = 5
    # How often a worker looks in the database for work that it was not told of.
    poll_interval: _Positive = 0.25
    # The most messages that a worker takes at once, up to 1,000. 1 turns batching off. If you do
    # not set it, a backlog is taken 250 at a time.
    batch_size: int = Field(default=100, ge=1, le=1000)
    # How long a message waits for its saga to start.
    early_wait: _Seconds = 3600
    # How long history, ended sagas, answers and message ids are kept.
    retention: _Positive = 7 * 86_400
    # How long a handler's transaction may run no SQL.
    idle_timeout: Annotated[_Seconds, Field(ge=1, le=86_400)] = 60
    # The largest size of a message, a timeout's payload or a saga's state.
    max_bytes: int = Field(default=1024 * 1024, ge=1)
    # What each saga's journal keeps. With "full", it also keeps messages' bodies and changed
    # values.
    journal: Literal["events", "full"] = "events"
    # How long a running task's lease lasts. A task whose worker dies runs again within about twice
    # this time.
    call_lease: Annotated[_Seconds, Field(ge=0.5, le=86_400)] = 30
    # The queues, or "*", on which a task that the broker lost is published again. If unset, they
    # are the queues whose workers are seen to take leases.
    leased_queues: _Names | None = None
    # Maps a limit's name to its `concurrency`, `rate`, `concurrency_per_share` and
    # `rate_per_share`.
    limits: Annotated[dict[_Name, Limit], BeforeValidator(lambda given: given or {})] = {}
    # For tests: maps a message's name to its longest wait. A time that an operator sets is kept.
    shorten: Annotated[dict[_Name, _Seconds], BeforeValidator(_by_name)] = {}

    @property
    def satellite_queue(self) -> str:
        return f"{self.endpoint}.SagaTimeouts"

    def endpoints_for(self, names: tuple[str, ...]) -> tuple[str, ...]:
        """What ``sagas_routes`` lists for a message's stored name and its aliases."""
        if not self.routes:
            return ()
        return tuple(dict.fromkeys(each for name in names for each in self.routes.get(name, ())))

    def due(self, type_name: str, requested: When, now: datetime) -> datetime:
        """When a timeout or delayed message is due, after any rule in ``sagas_shorten``."""
        due = resolve(requested, now)
        longest = self.shorten.get(type_name)
        return due if longest is None else min(due, now + timedelta(seconds=longest))


def read_settings(values: Mapping[str, Any], app_name: str | None) -> Settings:
    """Check settings that are given by their full lower-case names."""
    known = [PREFIX + field for field in Settings.model_fields]
    for name in values:
        if name not in known:
            raise ConfigurationError(f"{name} is not a setting.{suggestion(name, known, 0)}")
    given = {name.removeprefix(PREFIX): value for name, value in values.items()}
    given["endpoint"] = given.get("endpoint") or app_name
    if given["endpoint"] in (None, "__main__"):
        raise ConfigurationError(
            "The endpoint has no name, because the Celery app has none. Set sagas_endpoint, or "
            'name the app, as in Celery("billing").'
        )
    try:
        settings = Settings(**given)
    except ValidationError as error:
        first = error.errors()[0]
        field = str(first["loc"][0])
        inside = "".join(f"{step}: " for step in first["loc"][1:]) if field == "limits" else ""
        raise ConfigurationError(
            f"{PREFIX}{field} cannot be {given[field]!r:.200}: {inside}"
            f"{first['msg'].removeprefix('Value error, ').rstrip('.')}."
        ) from None
    for field in ("error_queue", "report_queue"):
        if getattr(settings, field) in (settings.endpoint, settings.satellite_queue):
            raise ConfigurationError(
                f"{PREFIX}{field} names a queue that this endpoint reads, so its own output "
                "would come back to it. Give it another name."
            )
    return settings
