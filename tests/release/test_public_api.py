import subprocess
import sys

from tests.release.public_api import SNAPSHOT, public_api


def test_the_public_api_is_the_frozen_one():
    """After an addition, run `python -m tests.release.public_api`. Nothing may be removed."""
    assert public_api() == SNAPSHOT.read_text(encoding="utf-8").splitlines()


def test_using_the_package_loads_no_web_framework_and_no_alembic():
    code = (
        "import sys, celery; from celery_sagas import *; Sagas(celery.Celery('a')).settings;"
        "print(*{name.partition('.')[0] for name in sys.modules})"
    )
    loaded = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert "celery_sagas" in loaded
    assert not loaded & {"alembic", "django", "flask", "jinja2", "werkzeug", "waitress"}
