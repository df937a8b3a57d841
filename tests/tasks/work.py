"""Plain Celery tasks that write what they did to a folder. Nothing here needs celery_sagas."""

import json
import time
from pathlib import Path


class Journal:
    def __init__(self, folder):
        self._folder = Path(folder)

    def add(self, label, **details):
        with (self._folder / "journal").open("a") as file:
            file.write(json.dumps({"label": label, **details}, default=repr) + "\n")

    def entries(self, prefix):
        path = self._folder / "journal"
        lines = path.read_text().split("\n")[:-1] if path.exists() else []
        return [entry for entry in map(json.loads, lines) if entry["label"].startswith(prefix)]

    def labels(self, prefix):
        return [entry["label"].removeprefix(prefix) for entry in self.entries(prefix)]

    def open(self, gate):
        (self._folder / gate).touch()

    def is_open(self, gate):
        return (self._folder / gate).exists()


def add_tasks(app):
    @app.task(name="work", bind=True, shared=False)
    def work(self, *given, label, result=None, waits_for=None, fails_until=None, repeat=1):
        journal, request = Journal(app.conf.journal), self.request
        journal.add(
            label,
            given=given,
            id=request.id,
            worker=request.hostname.partition("@")[0],
            tenant=request.get("tenant"),
        )
        while waits_for and not journal.is_open(waits_for):
            time.sleep(0.02)
        if fails_until and not journal.is_open(fails_until):
            raise RuntimeError(f"{label} is sold out")
        return result * repeat if repeat > 1 else result

    @app.task(name="add", shared=False)
    def add(x, y):
        return x + y

    @app.task(name="returns_object", shared=False)
    def returns_object():
        return object()
