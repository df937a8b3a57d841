"""The code and settings that a harness takes from its arguments."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

from celery import Celery

from celery_sagas.api.context import Context
from celery_sagas.api.errors import InvalidArgument
from celery_sagas.api.registry import Registry
from celery_sagas.api.saga import Saga
from celery_sagas.api.settings import PREFIX, Settings, read_settings
from celery_sagas.api.workflow import Workflow
from celery_sagas.broker.config import settings_of
from celery_sagas.endpoint import Sagas

UnderTest = Sagas | type[Saga] | Workflow[..., Any] | Callable[[Any, Context], None]

# A debugger may pause for long.
_ALWAYS = {"sagas_idle_timeout": 86_400}


def endpoint_in(parts: Sequence[UnderTest]) -> Sagas | None:
    found = [part for part in parts if isinstance(part, Sagas)]
    if len(found) > 1:
        raise InvalidArgument("A harness is one endpoint. Open one for each Sagas object.")
    return found[0] if found else None


def app_of(sagas: Sagas | None) -> Any:
    return sagas.app if sagas and sagas._parts.has_app else _plain_app()


def settings_for(sagas: Sagas | None, given: Mapping[str, Any]) -> Settings:
    values: dict[str, Any] = {"sagas_report_timeouts": sagas is None}
    if sagas and sagas._parts.has_app:
        values = {PREFIX + name: value for name, value in settings_of(sagas.app)}
    return read_settings({**values, **_ALWAYS, **given}, "harness")


def registry_for(sagas: Sagas | None, parts: Sequence[UnderTest]) -> Registry:
    if sagas and len(parts) == 1:
        return sagas._parts.registry
    # A new one, so that what the test adds is gone from the app afterwards.
    registry, theirs = Registry(), sagas._parts.registry if sagas else Registry()
    registry.middleware, registry.header_stamps = theirs.middleware, theirs.header_stamps
    for part in (*(saga.cls for saga in theirs.sagas), *theirs.handlers, *parts):
        if isinstance(part, Sagas):
            continue
        if isinstance(part, type | Workflow):
            registry.add_saga(part)
        elif callable(part):
            registry.add_handler(part, theirs.limits.get(part))
        else:
            raise InvalidArgument(
                "A harness takes saga classes, workflows, handler functions and a Sagas object, "
                f"not {part!r:.100}."
            )
    return registry


@cache
def _plain_app() -> Any:
    # Without a result backend, a chord would be refused.
    return Celery("harness", backend="cache+memory://", set_as_current=False, fixups=[])
