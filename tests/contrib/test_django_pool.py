"""Django's "pool" option, whose connections belong to the app's own tasks and requests."""

import pytest
import sqlalchemy as sa

from celery_sagas import Message
from tests.contrib.depot import PROJECT, NoteSession, environment
from tests.contrib.processes import python
from tests.support.servers import administrator

OF_TWO = {"pool": {"min_size": 2, "timeout": 60}}
WAITING = "SELECT pid FROM pg_stat_activity WHERE datname = current_database() AND wait_event = "


class Write(Message):
    text: str
    then: str = ""


@pytest.fixture
def url(postgresql_url):
    return sa.make_url(postgresql_url).set(drivername="postgresql+psycopg").render_as_string(False)


def test_the_projects_cases_pass(url):
    command = ("test", "--noinput", f"{PROJECT}.cases")
    assert "OK (skipped=2)" in python(
        "-m", "django", *command, env=environment(url, {"pool": True})
    )


@pytest.mark.parametrize("pool", ["threads", "gevent"])
def test_tasks_may_have_the_whole_pool_while_our_threads_go_on(url, depot, pool, saga_wait):
    site = depot(url, OF_TWO)
    worker = site.worker(pool=pool, concurrency=3)
    site.sagas.send(NoteSession(number=1))
    saga_wait(lambda: site.sql("SELECT text FROM depot_entry"))
    with site.engine.begin() as holder:
        holder.exec_driver_sql("SELECT pg_advisory_xact_lock(1)")
        for _ in range(2):
            site.app.send_task("depot.hold_a_connection", [1])
        saga_wait(lambda: len(site.sql(WAITING + "'advisory'")) == 2)
        # It is the dispatcher that publishes a task which was put off.
        site.sagas.schedule(site.app.signature("depot.note_session"), delay=0.1, key="later")
        saga_wait(lambda: not site.sagas.schedules.list())
    saga_wait(lambda: len(site.sql("SELECT text FROM depot_entry")) == 2)
    assert worker.stop() == 0
    assert "Traceback" not in worker.logs()


def test_a_handler_that_has_the_only_connection_is_stopped_at_its_limit(url, depot, saga_wait):
    site = depot(url, {"pool": {"min_size": 1, "timeout": 600}}, sagas_handler_time_limit=1)
    site.worker(pool="threads", concurrency=1)
    site.sagas.send(Write(text="a", then="stuck in SQL"))
    [entry] = saga_wait(site.sagas.failed.list)
    assert "time limit of 1 s" in entry.error
    assert site.sql(WAITING + "'PgSleep'") == []


def test_a_send_gives_its_connection_back_and_survives_a_restart(url, depot):
    script = """
        import psycopg
        sagas.send(Write(text="a"))
        connection.pool.wait()
        print(connection.connection, connection.pool.get_stats()["pool_available"])
        with psycopg.connect(**connection.get_connection_params()) as other:
            other.execute(
                "SELECT pg_terminate_backend(pid, 20000) FROM pg_stat_activity"
                " WHERE datname = current_database() AND usename = user AND pid <> pg_backend_pid()"
            )
        sagas.send(Write(text="b"))
    """
    site = depot(url, OF_TWO)
    assert site.run(script).startswith("None 2\n")
    assert site.sql("SELECT count(*) FROM celery_sagas_messages") == [2]


@pytest.mark.parametrize("options", [OF_TWO, {}], ids=["pooled", "persistent"])
@pytest.mark.parametrize("block", ["nullcontext()", "transaction.atomic()"])
def test_one_refused_write_replaces_the_read_only_connections(url, depot, options, block):
    script = f"""
        from contextlib import nullcontext
        from django.db import close_old_connections

        def alter(how):
            with connection.cursor() as cursor:
                name = connection.settings_dict["NAME"]
                cursor.execute(f"BEGIN READ WRITE; ALTER DATABASE {{name}} {{how}}; COMMIT")

        connection.settings_dict["CONN_MAX_AGE"] = 0 if connection.pool else None
        alter("SET default_transaction_read_only = on")
        connection.close()
        connection.close_pool()
        connection.pool and connection.pool.open(wait=True)
        connection.ensure_connection()
        alter("RESET ALL")
        for n in range(4):
            try:
                with {block}:
                    sagas.send(Write(text=str(n)))
            except Exception as error:
                print("refused", n, "read-only" in str(error))
            close_old_connections()
    """
    assert depot(url, options).run(script) == "refused 0 True\n"


def test_a_worker_that_starts_in_an_outage_waits_and_then_works(url, depot, saga_wait):
    site, name = depot(url, {"pool": {"timeout": 1}}), sa.make_url(url).database
    site.sagas.send(NoteSession(number=1))
    with administrator("postgresql") as server:
        server.exec_driver_sql(f"ALTER DATABASE {name} ALLOW_CONNECTIONS false")
        worker = site.worker(pool="threads", concurrency=1)
        site.app.send_task("celery_sagas.wake", queue=site.sagas.settings.endpoint)
        saga_wait(lambda: "Messages wait for the database" in worker.logs())
        server.exec_driver_sql(f"ALTER DATABASE {name} ALLOW_CONNECTIONS true")
    saga_wait(lambda: site.sql("SELECT text FROM depot_entry"))
    assert "the worker will wait for it" in worker.logs()


def test_a_worker_with_a_wrong_database_name_stops_and_says_so(url, depot):
    site = depot(url, {"pool": {"timeout": 1}})
    site.env["DEPOT_DATABASE"] += "_misspelt"
    worker = site.worker(wait=False)
    assert worker.wait_for_exit() != 0
    assert "does not exist" in worker.logs() and " ready." not in worker.logs()
