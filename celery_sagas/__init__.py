"""Sagas with durable, manageable timeouts for an existing Celery app."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from celery_sagas.api.context import Context
    from celery_sagas.api.decorators import handles, on_not_found, on_timeout, starts
    from celery_sagas.api.errors import (
        BrokerUnavailable,
        ChangeRejected,
        ConfigurationError,
        DeclarationError,
        InvalidArgument,
        NotFound,
        SagasError,
        SchemaError,
        Unrecoverable,
    )
    from celery_sagas.api.failures import FailedMessage
    from celery_sagas.api.history import Change
    from celery_sagas.api.message import Message, TaskFailed, TaskSucceeded
    from celery_sagas.api.saga import Saga
    from celery_sagas.api.timeouts import Timeout
    from celery_sagas.api.times import local_time
    from celery_sagas.client import Client
    from celery_sagas.endpoint import Sagas

__all__ = [
    "BrokerUnavailable",
    "Change",
    "ChangeRejected",
    "Client",
    "ConfigurationError",
    "Context",
    "DeclarationError",
    "FailedMessage",
    "InvalidArgument",
    "Message",
    "NotFound",
    "Saga",
    "Sagas",
    "SagasError",
    "SchemaError",
    "TaskFailed",
    "TaskSucceeded",
    "Timeout",
    "Unrecoverable",
    "handles",
    "local_time",
    "on_not_found",
    "on_timeout",
    "starts",
]

# Imported on first use, since every pytest run and `celery` command loads this package.
_MODULES = {
    "client": ("Client",),
    "endpoint": ("Sagas",),
    "api.context": ("Context",),
    "api.decorators": ("handles", "on_not_found", "on_timeout", "starts"),
    "api.errors": (
        "BrokerUnavailable",
        "ChangeRejected",
        "ConfigurationError",
        "DeclarationError",
        "InvalidArgument",
        "NotFound",
        "SagasError",
        "SchemaError",
        "Unrecoverable",
    ),
    "api.failures": ("FailedMessage",),
    "api.history": ("Change",),
    "api.message": ("Message", "TaskFailed", "TaskSucceeded"),
    "api.saga": ("Saga",),
    "api.timeouts": ("Timeout",),
    "api.times": ("local_time",),
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        for module, names in _MODULES.items():
            if name in names:
                return getattr(import_module(f"{__name__}.{module}"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
