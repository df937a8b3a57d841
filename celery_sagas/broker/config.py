"""Reading the ``sagas_*`` settings out of a Celery app."""

from typing import Any

from celery_sagas.api.settings import PREFIX, Settings, read_settings


def settings_of(app: Any) -> Settings:
    return read_settings(values_of(app), app.main)


def values_of(app: Any) -> dict[str, Any]:
    conf = app.conf
    conf.get("broker_url")  # Reading a key loads the configuration, and with it the namespace.
    namespace = (app.namespace or "").lower().rstrip("_") + "_"
    values: dict[str, Any] = {}
    for source in app.conf.maps:
        for key in source:
            name = str(key).lower().removeprefix(namespace)
            if name.startswith(PREFIX):
                values.setdefault(name, source[key])
    return values
