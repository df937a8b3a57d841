"""Finding, by name, the integrations for the libraries that a program has already imported."""

import sys
from importlib import import_module
from typing import Any

# A module that the program may import, and the module whose ``attach(sagas)`` then runs.
_BY_LIBRARY = {
    "celery_sagas.contrib.django": "celery_sagas.contrib.django",
    "flask": "celery_sagas.contrib.flask",
    "opentelemetry.trace": "celery_sagas.contrib.opentelemetry",
    "sentry_sdk": "celery_sagas.contrib.sentry",
}


class Integrations:
    """Those that one endpoint has yet to attach. A library may be imported at any time."""

    def __init__(self) -> None:
        self._waiting = dict(_BY_LIBRARY)

    def any_ready(self) -> bool:
        return not sys.modules.keys().isdisjoint(self._waiting)

    def attach_ready(self, sagas: object) -> None:
        for library in [name for name in self._waiting if name in sys.modules]:
            import_module(self._waiting[library]).attach(sagas)
            self._waiting.pop(library, None)


def adopt(sagas: object, app: Any) -> bool:
    """Hand a web framework's app to its integration. Returns False if there is none."""
    flask = sys.modules.get("flask")
    if flask is None or not isinstance(app, flask.Flask):
        return False
    import_module(_BY_LIBRARY["flask"]).adopt(sagas, app)
    return True
