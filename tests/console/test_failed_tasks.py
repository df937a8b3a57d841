import pytest

from celery_sagas.console import create_console
from tests.console.helpers import DUE, submit
from tests.console.shipping import Labelled, Packed, Parcel
from tests.operations.desk import Desk
from tests.support.site import deployed


@pytest.fixture(scope="module")
def shipping(site):
    """Three parcels whose task has failed. Each is named for what its saga does then."""
    with deployed("tests.console.shipping", site.database_url, site.broker_url) as shipping:
        shipping.worker(pool="threads", concurrency=2)
        sagas = shipping.sagas
        for name in ("give_up", "remember", None):
            parcel = name or "parked"
            sagas.send_many(
                [Packed(parcel=parcel, due=DUE), Labelled(parcel=parcel, on_failure=name)]
            )
        shipping.wait_until(
            lambda: (
                sagas.failed.list()
                and getattr(sagas.state(Parcel, "remember"), "failures", None)
                and Desk(shipping).json("list", "--status", "ended")
            )
        )
        yield shipping


@pytest.fixture
def client(shipping):
    return create_console(shipping.sagas, auth=False).test_client()


def test_an_aborted_saga_says_so_and_names_the_task_and_its_exception(shipping, client):
    page = client.get("/sagas/find?saga=Parcel&key=give_up").text
    [listed] = client.get("/api/sagas?status=ended").json["items"]

    assert "The task print_label failed with ConnectionError." in page
    for text in (page, client.get("/sagas?status=ended").text):
        assert (">aborted<" in text, ">completed<" in text) == (True, False)
    assert listed["status"] == "aborted"
    assert "give_up   aborted" in Desk(shipping).run("list").stdout


def test_a_password_in_a_tasks_error_is_neither_shown_nor_found(shipping, client):
    [entry], run = shipping.sagas.failed.list(), Desk(shipping).run
    assert b"hunter2" in entry.body
    paths = ["/failed", f"/failed/{entry.id}"]
    paths += [f"/sagas/find?saga=Parcel&key={key}" for key in ("parked", "remember")]

    shown = [client.get(root + path).text for path in paths for root in ("", "/api")]
    shown += [run("failed", "show", entry.id).stdout, run("show", "Parcel", "remember").stdout]

    assert [("hunter2" in text, "app:***@db" in text) for text in shown] == [(False, True)] * 10
    searches = ("app:hunter2@", "hunter", "postgresql://app:***@db")
    found = [client.get("/api/failed", query_string={"error": text}).json for text in searches]
    # The task's source, in the traceback, has the word but not the password.
    assert [len(each["items"]) for each in found] == [0, 1, 1]


def test_a_retry_from_the_page_does_not_store_the_mask(shipping, client, monkeypatch):
    [entry], bodies = shipping.sagas.failed.list(), []
    shown = client.get(f"/api/failed/{entry.id}").json["body"]
    monkeypatch.setattr(
        "celery_sagas.failed.decisions._retry", lambda _, row, body, actor: bodies.append(body)
    )

    assert submit(client, f"/failed/{entry.id}", action="retry", body=shown).status_code == 303
    assert bodies == [None]
