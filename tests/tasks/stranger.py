"""A worker in which celery_sagas cannot be imported, and that knows only its own queue."""

import json
import os
import sys

from celery import Celery

from tests.tasks.work import add_tasks

for name in ["celery_sagas", *(name for name in sys.modules if name.startswith("celery_sagas."))]:
    sys.modules[name] = None

app = Celery("stranger")
app.conf.update(json.loads(os.environ["STRANGER_SETTINGS"]), task_create_missing_queues=False)
add_tasks(app)
