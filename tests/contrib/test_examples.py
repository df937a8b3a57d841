"""The Django shop, the Flask app and the FastAPI app, each through HTTP with a real worker."""

import json

import sqlalchemy as sa

from tests.contrib.processes import ROOT, python, web_server
from tests.support.brokers import isolated_settings

SHOP = ROOT / "examples" / "django_shop"


def project_environment(project, folder, url, celery, **settings):
    url = sa.make_url(url)
    database = {"ENGINE": "django.db.backends.postgresql", "NAME": url.database, "HOST": url.host}
    database |= {"PORT": url.port, "USER": url.username, "PASSWORD": url.password}
    lines = [f"from {project}.settings import *", f"DATABASES['default'] = {database!r}"]
    lines += [f"CELERY_{name.upper()} = {value!r}" for name, value in celery.items()]
    lines += [f"{name} = {value!r}" for name, value in settings.items()]
    (folder / "test_settings.py").write_text("\n".join(lines))
    return {"DJANGO_SETTINGS_MODULE": "test_settings", "PYTHONPATH": str(folder)}


def end_sessions(url):
    query = """SELECT count(pg_terminate_backend(pid)) FROM pg_stat_activity
        WHERE datname = current_database() AND pid <> pg_backend_pid()"""
    with sa.create_engine(url, poolclass=sa.NullPool).connect() as connection:
        return connection.exec_driver_sql(query).scalar()


def test_the_shop_keeps_paid_orders_and_restocks_unpaid_ones(
    postgresql_url, any_broker_url, new_endpoint, saga_worker, saga_wait, tmp_path
):
    celery = isolated_settings(any_broker_url, new_endpoint(any_broker_url))
    celery["sagas_eta_horizon"] = 0.1
    here = {"env": project_environment("shop", tmp_path, postgresql_url, celery), "cwd": SHOP}
    python("manage.py", "migrate", **here)
    worker = saga_worker("shop", wait=False, **here)
    order = {"product": "teapot", "email": "buyer@example.com"}

    with web_server("manage.py", "runserver", "--noreload", "{port}", **here) as request:
        assert request("/orders/", order) == (201, {"number": 1})
        assert request("/orders/", order) == (201, {"number": 2})
        assert request("/orders/", order)[0] == 409
        assert request("/orders/1/pay/", {})[0] == request("/orders/1/pay/", {})[0] == 202
        worker.wait_for_log("Order 1 is on its way", timeout=120)
        assert request("/orders/1/") == (200, {"status": "paid", "stock": 0})

        # The worker's threads must get over losing their connections.
        assert end_sessions(postgresql_url) > 0

        # Neither the paid order nor the refused one has a timeout.
        listing = ("manage.py", "sagas", "timeouts", "list", "--json")
        (hold,) = json.loads(python(*listing, **here))
        assert str(hold["key"]) == "2"
        # Beyond the horizon, so only the dispatcher can make it fire.
        move = ("timeouts", "reschedule", hold["id"], "--at", "+1s")
        python("-m", "celery", "-A", "shop", "sagas", *move, **here)
        worker.wait_for_log("Order 2 was not paid in time")
        assert request("/orders/2/") == (200, {"status": "expired", "stock": 1})

        request("/orders/2/pay/", {})
        saga_wait(lambda: request("/orders/2/")[1]["status"] == "refund due")

    assert worker.stop() == 0
    assert "Traceback" not in worker.logs()


def test_the_flask_app_ends_only_the_trial_that_was_not_paid_for(
    sqlite_url, any_broker_url, new_endpoint, saga_worker, saga_wait
):
    name = new_endpoint(any_broker_url)
    celery = isolated_settings(any_broker_url, name) | {
        "sagas_shorten": {"TrialOver": 1},
        # The worker does not read the default queue, so the task arrives only by this route.
        "task_routes": {"*.say_goodbye": {"queue": f"{name}.reports"}},
    }
    env = {"FLASK_SQLALCHEMY_DATABASE_URI": sqlite_url, "FLASK_CELERY": json.dumps(celery)}
    flask = ("-m", "flask", "--app", "examples.flask_app")
    python(*flask, "init-db", env=env)

    with web_server(*flask, "run", "--port={port}", env=env) as request:
        assert request("/accounts/", {"email": "stays@example.com"}) == (201, {"id": 1})
        assert request("/accounts/1/subscribe", {})[0] == 202
        assert request("/accounts/", {"email": "leaves@example.com"}) == (201, {"id": 2})
        assert request("/accounts/", {"email": "Leaves@example.com "})[0] == 409
        worker = saga_worker("examples.flask_app.worker", env=env, queues=[name, f"{name}.reports"])

        worker.wait_for_log("The trial of leaves@example.com is over")
        assert request("/accounts/1") == (200, {"plan": "paid"})
        assert request("/accounts/2") == (200, {"plan": "ended"})
        request("/accounts/2/subscribe", {})
        saga_wait(lambda: request("/accounts/2")[1] == {"plan": "paid"})

    assert "Traceback" not in worker.logs()


def test_the_fastapi_app_sends_through_asyncpg(
    postgresql_url, any_broker_url, new_endpoint, saga_worker, saga_wait, tmp_path
):
    celery = isolated_settings(any_broker_url, new_endpoint(any_broker_url))
    (tmp_path / "seats_settings.py").write_text(f"globals().update({celery!r})")
    env = {
        "BROKER_URL": any_broker_url,
        "DATABASE_URL": postgresql_url,
        "ASYNC_DATABASE_URL": f"postgresql+asyncpg://{postgresql_url.partition('://')[2]}",
        "CELERY_CONFIG_MODULE": "seats_settings",
        "PYTHONPATH": str(tmp_path),
    }
    uvicorn = ("-m", "uvicorn", "examples.fastapi_app.web:api", "--port={port}")

    with web_server(*uvicorn, env=env) as request:
        assert request("/seats/1A", {}) == (201, {"seat": "1A"})
        assert request("/seats/1A", {})[0] == 409
        worker = saga_worker("examples.fastapi_app.app", env=env, cwd=ROOT)
        saga_wait(lambda: request("/seats/1A")[1]["until"])
        assert request("/seats/1A/payment", {})[0] == 202
        saga_wait(lambda: request("/seats/1A")[1] == {"status": "paid", "until": None})

    assert "Traceback" not in worker.logs()
