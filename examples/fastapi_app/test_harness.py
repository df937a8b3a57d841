from datetime import timedelta

from fastapi.testclient import TestClient

from celery_sagas.testing import Harness
from examples.fastapi_app.app import sagas
from examples.fastapi_app.web import api


def test_only_the_unpaid_seat_is_freed(tmp_path, monkeypatch):
    monkeypatch.setenv("ASYNC_DATABASE_URL", f"sqlite+aiosqlite:///{tmp_path}/db")
    with Harness(sagas, database=f"sqlite:///{tmp_path}/db") as harness, TestClient(api) as client:
        assert client.post("/seats/1A").status_code == client.post("/seats/1B").status_code == 201
        assert client.post("/seats/1B").status_code == 409
        assert len(harness.timeouts) == 2
        client.post("/seats/1A/payment")

        harness.advance(timedelta(minutes=10))

        assert client.get("/seats/1A").json() == {"status": "paid", "until": None}
        assert client.get("/seats/1B").json() == {"status": "free", "until": None}
        assert client.post("/seats/1B/payment").status_code == 409
