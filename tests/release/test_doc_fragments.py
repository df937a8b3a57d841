"""The manual's `py` blocks cannot run alone, so each runs in a project of the kind that it assumes.

In a project's files, a line `<page N>` stands for that page's Nth fragment, and `<page>` for
all its `python` blocks. A fragment that is an excerpt of a tested example needs no project.
"""

import os
import re
import subprocess
import sys
import textwrap

import pytest

from tests.release.test_docs import MANUAL, PAGES, ROOT

FRAGMENT = re.compile(r"^```py\n(.*?)^```", re.MULTILINE | re.DOTALL)
FRAGMENTS = {
    f"{page.stem} {number}": code
    for page in MANUAL
    for number, code in enumerate(FRAGMENT.findall(page.read_text(encoding="utf-8")), 1)
}
PLACE = re.compile(r"^( *)<(.+)>$", re.MULTILINE)
# What the reader has, and what the test puts in its place so that it needs no server.
STAND_INS = {
    "redis://localhost": "sqla+sqlite:///broker.sqlite3",
    "postgresql+psycopg://localhost/billing": "sqlite:///billing.sqlite3",
    "timedelta(seconds=10)": "timedelta(seconds=3)",
    "INSTALLED_APPS = [...,": "INSTALLED_APPS = [*OWN_APPS,",
    "BatchSpanProcessor(ConsoleSpanExporter())": "processor",
}

DJANGO = {
    "pytest.ini": "[pytest]\nDJANGO_SETTINGS_MODULE = shop.settings",
    "shop/__init__.py": """
        from celery import Celery
        app = Celery("project", broker="memory://")
        app.config_from_object("django.conf:settings", namespace="CELERY")""",
    "shop/settings.py": """
        SECRET_KEY, ROOT_URLCONF = "test", "shop.urls"
        DATABASES = {"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": "db.sqlite3"}}
        MIDDLEWARE = [
            "django.contrib.sessions.middleware.SessionMiddleware",
            "django.contrib.auth.middleware.AuthenticationMiddleware",
        ]
        OWN_APPS = [f"django.contrib.{x}" for x in ("auth", "contenttypes", "sessions")]
        OWN_APPS.append("orders")
        <django 1>""",
    "shop/urls.py": """
        from django.urls import path
        from orders.views import hold_status, place
        <console 1>
        urlpatterns += [path("orders/", place), path("orders/<int:number>", hold_status)]""",
    "orders/__init__.py": "",
    "orders/models.py": """
        from django.db import models
        class Order(models.Model):
            product, email = models.TextField(), models.TextField()
            status = models.TextField(default="placed")""",
    "orders/sagas.py": "<django 2>\n<django 7>",
    "orders/views.py": "<django 3>\n<django 4>",
    "test_it.py": """
        from datetime import timedelta
        import pytest
        from django.db import transaction
        from django.test import TestCase
        from orders.models import Order
        from orders.sagas import OrderPlaced
        <django 9>
        <django 10>
        def test_the_handle_of_a_key(client, django_saga_harness):
            django_saga_harness()
            placed = client.post("/orders/", {"product": "teapot", "email": "a@example.com"})
            assert client.get(f"/orders/{placed.json()['order']}").json() == {"status": "live"}
        def test_the_saga_class(django_saga_harness):
            harness = django_saga_harness()
            <django 8>
            harness.advance(timedelta(minutes=15))
            assert Order.objects.get().status == "expired"
        def test_the_console(client, admin_user):
            assert client.get("/sagas/timeouts").status_code == 302
            client.force_login(admin_user)
            assert client.get("/sagas/timeouts").status_code == 200""",
}

TUTORIAL = {
    "billing.py": "<tutorial>",
    "test_it.py": """
        import pytest
        from billing import *
        del test_an_unpaid_invoice_raises_an_alert
        sagas.migrate()
        def test_it(saga_worker, saga_wait):
            worker = saga_worker("billing")
            <tutorial 1>
            assert (first.get(), second.get()) == ("paid", "overdue")
            worker.wait_for_log("Invoice A-2 is overdue")
            saga_wait(lambda: sagas.timeouts.list(key="A-3"))
            <tutorial 2>
            worker.wait_for_log("Invoice A-3 is overdue")
            assert "A-1" not in worker.logs()
        <testing 1>
        <testing 2>
        @pytest.fixture
        def celery_app():
            return sagas.app
        def test_the_nodes(celery_broker, celery_worker, saga_wait):
            invoice.delay("C-1", datetime.now(timezone.utc) + timedelta(1))
            saga_wait(lambda: sagas.timeouts.list(key="C-1"), sagas=sagas)""",
}

PLAIN_CELERY = {
    "celeryconfig.py": "<plain-celery 1>",
    "billing/__init__.py": """
        from celery import Celery
        app = Celery(broker="memory://")
        app.config_from_object("celeryconfig")""",
    "billing/sagas.py": "from examples.overdue_invoices.saga import *",
    "migrations/versions/README": "",
    "migrations/env.py": """
        import sqlalchemy as sa
        from alembic import context
        metadata = sa.MetaData()
        with sa.create_engine("sqlite:///billing.sqlite3").connect() as connection:
            <plain-celery 2>
            context.run_migrations()""",
    "test_it.py": """
        import subprocess, sys
        from alembic import command, config
        def test_the_settings_migrate_and_alembic_would_drop_nothing():
            subprocess.check_call([sys.executable, *"-m celery -A billing sagas migrate".split()])
            assert b"celery_sagas_timeouts" in open("billing.sqlite3", "rb").read()
            settings = config.Config()
            settings.set_main_option("script_location", "migrations")
            command.check(settings)""",
}

CALLS = {
    "billing.py": "<tutorial>",
    "shop.py": "<sagas>",
    "test_it.py": """
        from datetime import timedelta
        import pytest, sqlalchemy as sa
        from celery import Celery
        from celery_sagas import Message, Sagas
        from celery_sagas.testing import Harness
        import billing
        from shop import OrderPlaced, PaymentReceived
        class SendSurvey(Message): order_id: int
        class PriceChanged(Message): sku: str

        def test_sending():
            app, engine = Celery("shop", broker="memory://"), sa.create_engine("sqlite:///s.db")
            sagas, webhook_id = Sagas(app, engine=engine), "hook-1"
            sagas.migrate()
            with engine.connect().execution_options(isolation_level="AUTOCOMMIT") as db_session:
                <sagas 1>
                assert db_session.scalar(sa.text("SELECT count(*) FROM celery_sagas_messages")) == 4

        def test_tasks_and_limits():
            app, engine = Celery("mail", broker="memory://"), sa.create_engine("sqlite:///m.db")
            sagas, send_email, db_session = Sagas(app, engine=engine), billing.alert_accounts, None
            other = Sagas(Celery("mail", broker="memory://"), engine=engine)
            other.migrate()
            <rate-limits 1>
            <tasks 1>
            assert [task.key for task in sagas.schedules.list()] == ["nightly"]
            assert [call.share for call in sagas.calls.list()] == ["acme", None]

        def test_tracing():
            from opentelemetry.sdk.trace.export import SimpleSpanProcessor
            from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
            spans = InMemorySpanExporter()
            processor = SimpleSpanProcessor(spans)
            <tracing 1>
            start_tracing()
            with Harness(billing.sagas) as harness:
                billing.invoice.delay("A-1", harness.now)
            assert spans.get_finished_spans()""",
}

PROJECTS = {
    "django": DJANGO,
    "tutorial": TUTORIAL,
    "plain-celery": PLAIN_CELERY,
    "calls": CALLS,
}


def filled(template):
    blocks = PAGES | FRAGMENTS
    code = PLACE.sub(lambda m: textwrap.indent(blocks[m[2]], m[1]), textwrap.dedent(template))
    for theirs, ours in STAND_INS.items():
        code = code.replace(theirs, ours)
    return code


@pytest.mark.parametrize("project", PROJECTS)
def test_a_project_made_of_fragments_works(project, tmp_path):
    for name, template in PROJECTS[project].items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(filled(template), encoding="utf-8")
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "test_it.py"],
        cwd=tmp_path,
        env={**os.environ, "PYTHONPATH": str(ROOT)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr


def test_every_fragment_has_a_project_or_is_from_an_example():
    files = "\n".join(text for project in PROJECTS.values() for text in project.values())
    placed = {name for _, name in PLACE.findall(files)}
    examples = "\n".join(path.read_text("utf-8") for path in (ROOT / "examples").rglob("*.py"))
    excerpts = {
        name
        for name, code in FRAGMENTS.items()
        if any(textwrap.indent(code, " " * depth) in examples for depth in (0, 4, 8))
    }
    assert set(FRAGMENTS) - placed - excerpts == set()
