"""The ``-A`` target of a test worker: the user's app, with the test's settings laid over it."""

import os

from celery.app.utils import find_app
from kombu.utils.json import loads

from celery_sagas.testing.workers import APP_VARIABLE, SETTINGS_VARIABLE

app = find_app(os.environ[APP_VARIABLE])

for _key, _value in loads(os.environ[SETTINGS_VARIABLE]).items():
    # Under a namespace Celery prefers the prefixed spelling, wherever the plain one is set.
    app.conf[f"{app.namespace}_{_key}".upper() if app.namespace else _key] = _value
