import json
import re
import subprocess
import sys

import pytest

from tests.release import openapi
from tests.release.public_api import SNAPSHOT, Manual, exported, public_api

FROZEN = SNAPSHOT.read_text(encoding="utf-8").splitlines()


def test_the_public_api_is_the_frozen_one():
    """After an addition, run `python -m tests.release.public_api`. See CONTRIBUTING.md."""
    assert public_api() == FROZEN


def test_the_snapshot_holds_only_what_the_manual_shows():
    manual = Manual()
    assert [line for line in FROZEN if not manual.shows(line)] == []


def test_the_manual_shows_every_exported_name():
    manual = Manual()
    frozen = {re.match(r"(?:class )?([\w.]+)", line)[1] for line in filter(manual.shows, FROZEN)}
    assert {name for name, _ in exported()} - frozen == set()


@pytest.mark.parametrize(
    "line",
    [
        "class celery_sagas.Runtime",
        "celery_sagas.Workflow.start_from(self, args, kwargs)",
        "celery_sagas.Context.__init__(self, draft)",
        "celery_sagas.Timeout.retry",  # Other entries show a `retry`.
        "celery_sagas.Happening = Event",
        "celery_sagas.signals.saga_paused",
        "setting sagas_colour = None",
        "command sagas polish",
        "command sagas list --colour",
        "console GET /static/<path:filename>",
    ],
)
def test_what_the_manual_does_not_show_is_noticed(line):
    assert not Manual().shows(line)


@pytest.mark.parametrize("site", ["console", "monitor"])
def test_the_openapi_document_is_the_frozen_one(site):
    """After an addition, run `python -m tests.release.openapi`. No field may be removed."""
    assert openapi.document(site) == json.loads(openapi.snapshot(site).read_text(encoding="utf-8"))


def heavy_modules(code):
    printed = subprocess.check_output(
        [sys.executable, "-c", f"{code}; import sys; print(*sys.modules)"], text=True
    )
    heavy = {"alembic", "django", "flask", "jinja2", "werkzeug", "waitress"}
    return {name for name in printed.split() if name.partition(".")[0] in heavy}


def test_importing_the_package_loads_no_web_framework_and_no_alembic():
    assert heavy_modules("import celery_sagas") == set()
    assert "flask" in heavy_modules("import celery_sagas.contrib.flask")


def test_using_the_package_loads_no_more_of_them_than_celery_does():
    # Kombu imports Django's lazy strings, where Django is installed.
    app = "import celery; app = celery.Celery('a')"
    ours = heavy_modules(f"{app}; from celery_sagas import *; Sagas(app).settings")
    assert ours == heavy_modules(app)
