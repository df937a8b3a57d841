"""A ``Sagas`` that finds the project's Celery app by itself."""

from collections.abc import Callable
from typing import Any

from celery import signals

from celery_sagas.api.errors import ConfigurationError
from celery_sagas.api.settings import PREFIX
from celery_sagas.broker import patches
from celery_sagas.endpoint import Sagas


def existing_app() -> Any:
    """The current Celery app, but not the placeholder that Celery makes when there is none."""
    app = patches.current_app()
    if app is not None and (app.set_as_current or app.main != "default"):
        return app
    # Only the thread that created an app sees it as current.
    apps = [each for each in patches.all_apps() if each.set_as_current]
    return apps[0] if len(apps) == 1 else None


def when_worker_starts(receiver: Callable[[Any], None]) -> None:
    """Call with the app of a worker or a ``celery`` command, while bootsteps can be added."""
    signals.import_modules.connect(lambda sender, **_: receiver(sender), weak=False)
    signals.worker_init.connect(lambda sender, **_: receiver(sender.app), weak=False)


class AutomaticSagas(Sagas):
    _shares_app = True

    def __init__(self, find: Callable[[], Any] = existing_app) -> None:
        super().__init__()
        self._find = find
        self._init_later(self._required_app)
        when_worker_starts(self._follow)

    def bind_if_possible(self) -> None:
        if self._own_parts.bound_app is None and (app := self._find()) is not None:
            self.init_app(app)

    def _required_app(self) -> Any:
        if (app := self._find()) is None:
            raise ConfigurationError(
                "The sagas have no Celery app, because none has been created yet. Import the "
                "module that creates it first, or call sagas.init_app(app)."
            )
        return app

    def _follow(self, app: Any) -> None:
        # Of several apps in one program, the current one need not be the one that was meant.
        if self._own_parts.bound_app is None or (
            app is not self._own_parts.bound_app and _has_saga_settings(app)
        ):
            self.init_app(app)


def _has_saga_settings(app: Any) -> bool:
    return any(PREFIX in str(key).lower() for source in app.conf.maps for key in source)
