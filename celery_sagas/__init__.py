"""Sagas with durable, manageable timeouts for an existing Celery app."""

from importlib import import_module
from typing import TYPE_CHECKING

from celery_sagas.contrib import _autogenerate

if TYPE_CHECKING:
    from celery_sagas.api.calls import BackOff, RetryPolicy
    from celery_sagas.api.context import Context
    from celery_sagas.api.decorators import handles, on_not_found, on_timeout, starts
    from celery_sagas.api.errors import (
        AskFailed,
        AskTimeout,
        BrokerUnavailable,
        ChangeRejected,
        ConfigurationError,
        DeclarationError,
        InvalidArgument,
        NotFound,
        NotIndexed,
        Rejected,
        SagasError,
        SchemaError,
        Unrecoverable,
        WorkflowFailed,
    )
    from celery_sagas.api.events import Change, Event, JournalEntry
    from celery_sagas.api.flow import Abort, CallFailed, Cancelled, Flow, SleepCancelled
    from celery_sagas.api.handle import Handle, Update
    from celery_sagas.api.lookups import Lookup
    from celery_sagas.api.message import Message, TaskFailed, TaskSucceeded
    from celery_sagas.api.progress import Progress
    from celery_sagas.api.saga import Saga
    from celery_sagas.api.timeouts import Timeout
    from celery_sagas.api.times import local_time
    from celery_sagas.api.workflow import ReceiveTimeout, Sleep, Workflow, workflow
    from celery_sagas.calls.models import Call, CallFilter
    from celery_sagas.client import Client
    from celery_sagas.endpoint import Sagas
    from celery_sagas.failed.models import FailedFilter, FailedMessage
    from celery_sagas.instances.models import Instance, InstanceFilter
    from celery_sagas.limits.models import LimitStatus, ShareStatus
    from celery_sagas.operations.paging import Page
    from celery_sagas.schedules.models import ScheduledTask, ScheduleFilter
    from celery_sagas.steps.models import RewindPreview, Step
    from celery_sagas.timeouts.models import TimeoutFilter
    from celery_sagas.worker.running import cancelled

__all__ = [
    "Abort",
    "AskFailed",
    "AskTimeout",
    "BackOff",
    "BrokerUnavailable",
    "Call",
    "CallFailed",
    "CallFilter",
    "Cancelled",
    "Change",
    "ChangeRejected",
    "Client",
    "ConfigurationError",
    "Context",
    "DeclarationError",
    "Event",
    "FailedFilter",
    "FailedMessage",
    "Flow",
    "Handle",
    "Instance",
    "InstanceFilter",
    "InvalidArgument",
    "JournalEntry",
    "LimitStatus",
    "Lookup",
    "Message",
    "NotFound",
    "NotIndexed",
    "Page",
    "Progress",
    "ReceiveTimeout",
    "Rejected",
    "RetryPolicy",
    "RewindPreview",
    "Saga",
    "Sagas",
    "SagasError",
    "ScheduleFilter",
    "ScheduledTask",
    "SchemaError",
    "ShareStatus",
    "Sleep",
    "SleepCancelled",
    "Step",
    "TaskFailed",
    "TaskSucceeded",
    "Timeout",
    "TimeoutFilter",
    "Unrecoverable",
    "Update",
    "Workflow",
    "WorkflowFailed",
    "cancelled",
    "handles",
    "local_time",
    "on_not_found",
    "on_timeout",
    "starts",
    "workflow",
]

# Imported on first use, since every pytest run and `celery` command loads this package.
_MODULES = {
    "client": ("Client",),
    "endpoint": ("Sagas",),
    "api.context": ("Context",),
    "api.decorators": ("handles", "on_not_found", "on_timeout", "starts"),
    "api.errors": (
        "AskFailed",
        "AskTimeout",
        "NotIndexed",
        "Rejected",
        "BrokerUnavailable",
        "ChangeRejected",
        "ConfigurationError",
        "DeclarationError",
        "InvalidArgument",
        "NotFound",
        "SagasError",
        "SchemaError",
        "Unrecoverable",
        "WorkflowFailed",
    ),
    "api.calls": ("BackOff", "RetryPolicy"),
    "limits.models": ("LimitStatus", "ShareStatus"),
    "api.handle": ("Handle", "Update"),
    "api.lookups": ("Lookup",),
    "api.flow": ("Abort", "CallFailed", "Cancelled", "Flow", "SleepCancelled"),
    "api.workflow": ("ReceiveTimeout", "Sleep", "Workflow", "workflow"),
    "api.events": ("Change", "Event", "JournalEntry"),
    "api.message": ("Message", "TaskFailed", "TaskSucceeded"),
    "api.progress": ("Progress",),
    "api.saga": ("Saga",),
    "api.timeouts": ("Timeout",),
    "api.times": ("local_time",),
    "timeouts.models": ("TimeoutFilter",),
    "operations.paging": ("Page",),
    "failed.models": ("FailedFilter", "FailedMessage"),
    "schedules.models": ("ScheduleFilter", "ScheduledTask"),
    "calls.models": ("Call", "CallFilter"),
    "instances.models": ("Instance", "InstanceFilter"),
    "steps.models": ("RewindPreview", "Step"),
    "worker.running": ("cancelled",),
}

_autogenerate.protect_tables()

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        for module, names in _MODULES.items():
            if name in names:
                return getattr(import_module(f"{__name__}.{module}"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
