"""The document pipeline, in a browser and with a real worker."""

import json
import re
from contextlib import ExitStack
from urllib.request import urlopen

import sqlalchemy as sa

from tests.console.browser import chromium, press
from tests.contrib.processes import ROOT, python, web_server
from tests.contrib.test_examples import project_environment
from tests.support.brokers import isolated_settings
from tests.support.servers import server_url

PROJECT = ROOT / "examples" / "documents"
SESSIONS = "SELECT count(*) FROM pg_stat_activity WHERE application_name = %(name)s"


def upload(page, name, pages):
    page.goto("/")
    text = b"budget budget minutes\n" * 40 * pages
    file = {"name": name, "mimeType": "text/plain", "buffer": text}
    page.get_by_label("Text file").set_input_files(file)
    press(page, "Upload")


def test_one_document_is_approved_and_another_cancelled(
    postgresql_url, new_endpoint, saga_worker, saga_wait, tmp_path
):
    from playwright.sync_api import expect

    celery = isolated_settings(redis := server_url("redis"), name := new_endpoint(redis))
    env = project_environment("office", tmp_path, postgresql_url, celery, MEDIA_ROOT=str(tmp_path))
    python("manage.py", "migrate", env=env, cwd=PROJECT)
    worker = saga_worker("office", wait=False, env=env, cwd=PROJECT)
    serve, engine = (
        ("manage.py", "runserver", "--noreload", "{port}"),
        sa.create_engine(postgresql_url, poolclass=sa.NullPool),
    )

    def sessions():
        with engine.connect() as connection:
            return connection.exec_driver_sql(SESSIONS, {"name": name}).scalar()

    with (
        web_server(*serve, env=env | {"PGAPPNAME": name}, cwd=PROJECT) as request,
        chromium() as browser,
    ):
        page, errors = browser.new_page(base_url=request.url), []
        page.on("pageerror", errors.append)
        state = page.get_by_role("status")

        upload(page, "<i>minutes.txt", pages=2)
        expect(state).to_have_text("Waiting for review")
        with ExitStack() as stack:
            for _ in range(8):
                stream = stack.enter_context(urlopen(f"{page.url}events/", timeout=60))
                assert b'"stage": "review"' in stream.readline()
            # Nine streams are open. The one connection is that of the thread that polls for all.
            saga_wait(lambda: sessions() == 1)
        page.get_by_role("link", name="Documents").click()
        page.get_by_role("link", name="<i>minutes.txt").click()
        expect(page.get_by_text("Keywords: budget, minutes")).to_be_visible()
        press(page, "Approve")
        expect(state).to_have_text("Published")
        [card] = (tmp_path / "library").iterdir()
        assert json.loads(card.read_text())["keywords"] == ["budget", "minutes"]

        # Reading all of this would take ten minutes.
        upload(page, "annals.txt", pages=2000)
        expect(state).to_have_text(re.compile(r"Reading page \d+ of 2000"))
        expect(state).not_to_have_text(state.inner_text())
        press(page, "Cancel")
        expect(state).to_have_text("Not published. It was cancelled.")
        expect(page.get_by_role("button")).to_have_count(0)
        assert [each.name for each in (tmp_path / "uploads").iterdir()] == [card.stem]

        assert request("/documents/00000000-0000-0000-0000-000000000000/events/")[0] == 404
        assert errors == []

    assert "Traceback" not in worker.logs()


def test_the_projects_own_tests_pass():
    assert "Ran 3 tests" in python("manage.py", "test", cwd=PROJECT)
