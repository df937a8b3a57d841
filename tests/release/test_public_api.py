import json
import subprocess
import sys

import pytest

from tests.release import openapi
from tests.release.public_api import SNAPSHOT, public_api


def test_the_public_api_is_the_frozen_one():
    """After an addition, run `python -m tests.release.public_api`. Nothing may be removed."""
    assert public_api() == SNAPSHOT.read_text(encoding="utf-8").splitlines()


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
