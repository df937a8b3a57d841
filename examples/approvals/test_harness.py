from datetime import timedelta

import pytest
from fastapi.testclient import TestClient

from examples.approvals.app import sagas
from examples.approvals.saga import Decided
from examples.approvals.web import api

REQUEST = {"id": "7", "invoice": "INV-1", "approvers": ["ann", "bob"], "manager": "max"}


@pytest.fixture
def harness(saga_harness):
    return saga_harness(sagas)


@pytest.fixture
def web(harness):
    with TestClient(api) as client:
        assert client.post("/approvals", json=REQUEST).json()["waiting_for"] == ["ann", "bob"]
        yield client


def vote(web, user, **more):
    return web.post("/votes", json={"id": "7", "user": user, **more})


def inbox(web, user):
    return [approval["invoice"] for approval in web.get(f"/inbox/{user}").json()]


def test_an_invoice_is_approved_by_its_last_vote(web, harness):
    assert vote(web, "ann").json() == {"waiting_for": ["bob"]}
    assert (inbox(web, "ann"), inbox(web, "bob")) == ([], ["INV-1"])

    assert vote(web, "bob").json() == {"waiting_for": []}
    assert harness.messages(Decided) == [Decided(invoice="INV-1", approved=True)]


def test_one_refusal_decides(web, harness):
    vote(web, "ann", approve=False)

    assert harness.messages(Decided) == [Decided(invoice="INV-1", approved=False)]
    assert inbox(web, "bob") == []


def test_what_cannot_be_accepted_is_answered_at_once_and_is_no_failure(web, harness):
    vote(web, "ann")
    began = harness.now

    assert vote(web, "ann").json() == {"detail": "No vote is awaited from ann."}
    assert web.post("/approvals", json=REQUEST).status_code == 409
    assert vote(web, "ann", id="no-such").status_code == 409
    assert web.get(f"/inbox/{'x' * 300}").status_code == 422
    assert (harness.now, harness.failed) == (began, [])


def test_after_three_days_the_manager_decides(web, harness):
    harness.advance(timedelta(days=3))

    assert (inbox(web, "ann"), inbox(web, "max")) == ([], ["INV-1"])
    vote(web, "max")
    assert harness.messages(Decided) == [Decided(invoice="INV-1", approved=True)]


def test_a_webhook_finds_the_approval_by_its_invoice(web, harness):
    web.post("/webhooks/voided", json={"invoice_id": "INV-1"})

    assert (inbox(web, "ann"), harness.timeouts) == ([], [])


def test_a_vote_that_no_worker_takes_is_withdrawn(web, harness):
    with harness.outage(timedelta(minutes=1)):
        assert vote(web, "ann").status_code == 503

    assert inbox(web, "ann") == ["INV-1"]
