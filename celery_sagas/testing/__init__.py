"""Tools for testing sagas. Import lazily here: pytest loads this package in every suite."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from celery_sagas.testing.driver import EndlessLoop
    from celery_sagas.testing.exploration import Exploration, InvariantBroken, explore
    from celery_sagas.testing.harness import Harness
    from celery_sagas.testing.recorder import PublishedTask, Report

__all__ = [
    "EndlessLoop",
    "Exploration",
    "Harness",
    "InvariantBroken",
    "PublishedTask",
    "Report",
    "explore",
]

_MODULES = {
    "EndlessLoop": "driver",
    "Exploration": "exploration",
    "Harness": "harness",
    "InvariantBroken": "exploration",
    "PublishedTask": "recorder",
    "Report": "recorder",
    "explore": "exploration",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
