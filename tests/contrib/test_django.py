import textwrap

import pytest
import sqlalchemy as sa

from tests.contrib.depot import PROJECT, NoteSession, environment
from tests.contrib.processes import python
from tests.support.site import create_tables

DRIVERS = ["sqlite", "postgresql+psycopg", "postgresql+psycopg2", "mysql"]


@pytest.mark.parametrize("driver", DRIVERS)
def test_the_projects_cases_pass_under_djangos_runner(driver, new_database):
    url = new_database(driver.partition("+")[0])
    if "+" in driver:
        url = f"{driver}://{url.partition('://')[2]}"
    # With DEBUG on, Django formats each of our statements for its log, which can fail too.
    command = ("test", "--noinput", "--debug-mode", f"{PROJECT}.cases")
    output = python("-m", "django", *command, env=environment(url))
    assert "Ran 44 tests" in output


def test_the_fixture_works_with_pytest_django(sqlite_url):
    cases = "tests/contrib/django_project/pytest_cases.py"
    options = ("-p", "no:celery", "-p", "no:cacheprovider", "--noconftest")
    assert "3 passed" in python("-m", "pytest", *options, cases, env=environment(sqlite_url))


@pytest.mark.parametrize("caller", ["in_a_thread", "async_to_sync(noting.aio.delay)"])
def test_a_workflow_in_an_apps_sagas_module_can_be_the_first_thing_used(caller, sqlite_url):
    create_tables(sa.create_engine(sqlite_url, poolclass=sa.NullPool))
    script = f"""
        import django
        from asgiref.sync import async_to_sync
        from concurrent.futures import ThreadPoolExecutor
        django.setup()
        from {PROJECT}.depot.sagas import noting

        def in_a_thread(text):
            return ThreadPoolExecutor().submit(noting.delay, text).result()

        print({caller}("a").status)
    """
    assert python("-c", textwrap.dedent(script), env=environment(sqlite_url)) == "pending\n"


def test_a_task_reports_progress_from_inside_its_own_transaction(postgresql_url, depot):
    site = depot(postgresql_url)
    worker = site.worker(wait=False, concurrency=1)
    script = """
        handle = noting.delay("a", counts=True)
        print(next(each.progress[0].meta for each in handle.watch(100) if each.progress))
        Entry.objects.create(text="a")
        handle.get(60)
    """
    assert site.run(script) == "{'done': 1}\n"
    assert sorted(site.sql("SELECT text FROM depot_entry")) == ["a", "noted a"]
    assert "Traceback" not in worker.logs()


def test_system_checks_name_each_bad_setting(sqlite_url):
    script = """
        import django
        django.setup()
        from django.core.checks import run_checks
        from django.test import override_settings
        from celery_sagas.contrib.django import sagas

        for settings in (
            {},
            {"CELERY_SAGAS_RETENSION": 5},
            {"CELERY_SAGAS_BATCH_SIZE": 0},
            {"CELERY_SAGAS_DATABASE_ALIAS": "othr"},
            {"CELERY_SAGAS_DATABASE_URL": "sqlite://"},
            {"SAGAS_RETENTION": 5},
        ):
            with override_settings(**settings):
                sagas.init_app(sagas.app)
                print([f"{each.id} {each.msg}" for each in run_checks()])
    """
    env = environment(sqlite_url) | {"DEPOT_OPTIONS": '{"transaction_mode": "IMMEDIATE"}'}
    output = python("-c", textwrap.dedent(script), env=env)
    clean, misspelt, bad, alias, url, unread = output.splitlines()
    assert clean == "[]"
    assert "E001" in misspelt and "sagas_retention" in misspelt
    assert "E001 sagas_batch_size cannot be 0" in bad
    assert "E001" in alias and '"other"' in alias
    assert "W001" in url
    assert "E002 SAGAS_RETENTION" in unread


def test_a_system_check_warns_of_each_sqlite_mode_in_which_a_view_cannot_wait(sqlite_url):
    script = """
        import django, sqlite3
        django.setup()
        from django.core.checks import run_checks
        from django.db import connection, transaction

        for mode in (None, "DEFERRED", "immediate", "EXCLUSIVE"):
            connection.close()
            connection.settings_dict["OPTIONS"]["transaction_mode"] = mode
            worker = sqlite3.connect(connection.settings_dict["NAME"], timeout=0)
            with transaction.atomic():
                try:
                    worker.execute("BEGIN IMMEDIATE")
                    is_overtaken = True
                except sqlite3.OperationalError:
                    is_overtaken = False
                worker.close()
            print(is_overtaken, *(each.id for each in run_checks()))
    """
    output = python("-c", textwrap.dedent(script), env=environment(sqlite_url))
    assert output.splitlines() == ["True celery_sagas.W002"] * 2 + ["False"] * 2


@pytest.mark.parametrize("own_sagas_first", [True, False])
def test_a_configured_project_shares_one_endpoint_on_the_chosen_alias(own_sagas_first, tmp_path):
    script = f"""
        import django
        from celery import Celery
        from django.conf import settings
        from django.core.management import call_command
        from django.db import connections, transaction
        from celery_sagas import Context, Message, Sagas

        def database(name):
            return dict(ENGINE="django.db.backends.sqlite3", NAME=name)

        def make():
            app = Celery("shop", broker="memory://")
            app.config_from_object("django.conf:settings", namespace="CELERY")
            return app

        settings.configure(
            INSTALLED_APPS=["celery_sagas.contrib.django"],
            DATABASES=dict(default=database("main"), orders=database("orders")),
            CELERY_SAGAS_DATABASE_ALIAS="orders",
        )
        if {own_sagas_first}:
            own = Sagas(make())
        django.setup()
        from celery_sagas.contrib.django import sagas

        class Ping(Message):
            text: str

        @sagas.handler
        def show(message: Ping, ctx: Context) -> None:
            print(message.text)

        if not {own_sagas_first}:
            app = make()
            assert sagas.app is app
            own = Sagas(app)
        call_command("migrate", verbosity=0)
        assert connections["orders"].introspection.table_names() == []
        call_command("migrate", database="orders", verbosity=0)
        for keep in (False, True):
            with transaction.atomic("orders"):
                own.send(Ping(text=f"kept: {{keep}}"))
                transaction.set_rollback(not keep, "orders")
        own._parts.loop.work()
    """
    assert python("-c", textwrap.dedent(script), cwd=tmp_path) == "kept: True\n"


def test_migrate_check_and_plan_know_when_the_saga_tables_are_due(sqlite_url):
    script = """
        import django
        django.setup()
        from django.core.management import call_command
        from django.db import connection
        from django.db.migrations.loader import MigrationLoader
        from celery_sagas.contrib.django import sagas
        from celery_sagas.store import schema

        def passes():
            try:
                return call_command("migrate", check_unapplied=True) is None
            except SystemExit:
                return False

        [(_, newest)] = MigrationLoader(None).graph.leaf_nodes("celery_sagas")
        assert newest.startswith(schema.REVISION), "contrib/django/migrations needs a new file"
        assert not passes()
        call_command("migrate", plan=True)
        assert not any("sagas" in name for name in connection.introspection.table_names())
        call_command("migrate", verbosity=0)
        assert passes()
        call_command("makemigrations", "celery_sagas", check_changes=True)
        # Going back loses nothing.
        call_command("migrate", "celery_sagas", "zero", verbosity=0)
        assert not passes()
        schema.check(sagas._parts.runtime.database)
    """
    output = python("-c", textwrap.dedent(script), env=environment(sqlite_url))
    assert "Create or upgrade the saga tables" in output


@pytest.mark.parametrize(
    ("database", "pool"),
    [("postgresql", "prefork"), ("postgresql", "gevent"), ("mysql", "threads")],
)
def test_a_worker_keeps_its_connection_from_one_lone_message_to_the_next(
    database, pool, new_database, depot, saga_wait
):
    site = depot(new_database(database))
    worker = site.worker(pool=pool, concurrency=1)
    app, sender, sql = site.app, site.sagas, site.sql

    def session_of_a_handler():
        before = sql("SELECT text FROM depot_entry")
        sender.send(NoteSession(number=len(before)))
        [entry] = saga_wait(lambda: set(sql("SELECT text FROM depot_entry")) - set(before))
        return entry.split()[1]

    [kept] = {session_of_a_handler() for _ in range(10)}

    # The app's own task gets a new connection, as Celery promises, and ours is not left beside it.
    app.send_task("depot.note_session")
    [entry] = saga_wait(lambda: sql("SELECT text FROM depot_entry WHERE left(text, 4) = 'task'"))
    assert entry.split()[1] != kept
    sessions = {
        "postgresql": "SELECT pid FROM pg_stat_activity",
        "mysql": "SELECT id FROM information_schema.processlist",
    }
    saga_wait(lambda: int(kept) not in sql(sessions[database]))

    assert session_of_a_handler() != kept
    assert worker.stop() == 0
    assert "Traceback" not in worker.logs()
