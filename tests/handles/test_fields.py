"""Publishing fields, watching them, and finding workflows by them."""

from datetime import date
from uuid import UUID

import pytest
import sqlalchemy as sa

from celery_sagas import (
    DeclarationError,
    Flow,
    InvalidArgument,
    Lookup,
    Message,
    NotIndexed,
    Unrecoverable,
    WorkflowFailed,
    workflow,
)
from celery_sagas.testing import Harness
from tests.support.servers import unique_name


class Webhook(Message):
    charge_id: UUID


class Approved(Message):
    by: str


@workflow(
    key="number",
    lookups=("tenant", "stage", "charge", "tags"),
    receives={Webhook: Lookup("charge", key="charge_id")},
)
async def order(flow: Flow, number: int, tenant: str) -> str:
    flow.set(tenant=tenant, stage="new", tags=["a", "b"], due=date(2030, 1, 1))
    await flow.sleep(10)
    flow.set(stage="charged", charge=UUID(int=number))
    await flow.receive(Webhook)
    flow.set(stage="paid")
    return "secret result"


@workflow(receives=[Approved])
async def review(flow: Flow) -> str:
    return (await flow.receive(Approved)).by


def test_fields_are_read_while_it_runs_and_after_its_end(harness):
    h = harness(order)
    handle = order.delay(1, "acme")
    first = {"tenant": "acme", "stage": "new", "tags": ["a", "b"], "due": "2030-01-01"}
    assert handle.fields == first
    h.advance(10)
    h.send(Webhook(charge_id=UUID(int=1)))
    assert handle.fields == first | {"stage": "paid", "charge": str(UUID(int=1))}


@pytest.mark.every_database
def test_find_gives_handles_in_pages(harness):
    h = harness(order)
    for number, tenant in enumerate(["acme", "acme", "other", "acme"], 1):
        order.delay(number, tenant)
        h.advance(4)
    assert [e.key for e in h.find(order, tenant="acme", stage="charged")] == [1, 2]
    [first] = h.find(order, tags="b", limit=1)
    assert [e.key for e in h.find(order, tags="b", after=first)] == [2, 3, 4]
    h.find(order, charge=UUID(int=2))[0].abort()
    assert [each.key for each in h.find(order, tenant="acme")] == [1, 4]
    with pytest.raises(InvalidArgument, match='no lookup "due"'):
        h.find(order, due=date(2030, 1, 1))


def test_a_webhook_that_comes_before_its_value_is_set_waits_for_it(harness):
    h = harness(order)
    handle = order.delay(1, "acme")
    h.send(Webhook(charge_id=UUID(int=1)))
    assert handle.get() == "secret result"


def test_a_handle_sends_to_its_own_instance_alone(harness):
    h = harness(order, review)
    ours, other = review.apply_async(countdown=5), review.delay()
    ours.send(Approved(by="ann"))
    assert (ours.get(), other.status) == ("ann", "live")
    paid = order.delay(1, "acme")
    paid.send(Webhook(charge_id=UUID(int=99)))
    assert paid.get() == "secret result"
    with pytest.raises(InvalidArgument, match="review takes no Webhook"):
        other.send(Webhook(charge_id=UUID(int=1)))
    with pytest.raises(Exception, match="does not say which review"):
        h.send(Approved(by="bob"))


def test_a_message_for_another_key_is_refused():
    class Go(Message):
        n: int

    @workflow(key="n", receives=[Go])
    async def job(flow: Flow, n: int) -> None:
        await flow.receive(Go)

    with Harness(job), pytest.raises(InvalidArgument, match="is for job '2', not for '1'"):
        job.delay(1).send(Go(n=2))


def test_watch_yields_each_change_and_ends(harness):
    h = harness(order)
    handle = order.apply_async([1, "acme"], countdown=1)
    h.send(Webhook(charge_id=UUID(int=1)), delay=30)
    seen = [(each.status, each.fields.get("stage")) for each in handle.watch()]
    assert seen == [("pending", None), ("live", "new"), ("live", "charged"), ("completed", "paid")]
    assert [each.status for each in order.delay(2, "acme").watch(timeout=5)] == ["live"]


def test_fields_outlast_a_restart(harness):
    @workflow(key="n", lookups="tenant")
    async def monthly(flow: Flow, n: int, month: int = 1) -> None:
        flow.set(month=month, **{"tenant": "acme"} if month == 1 else {})
        await flow.sleep(10)
        flow.restart(n, month + 1)

    h = harness(monthly)
    monthly.delay(1)
    h.advance(25)
    assert [each.fields for each in h.find(monthly, tenant="acme")] == [
        {"tenant": "acme", "month": 3}
    ]


def test_reindexing_gives_live_instances_the_fields_that_new_code_sets(harness):
    def deployed(is_new):
        @workflow(key="n", lookups=["tenant"] * is_new)
        async def waiting(flow: Flow, n: int, tenant: str) -> None:
            if is_new:
                flow.set(tenant=tenant)
            await flow.sleep(3600)

        return waiting, harness(waiting, sagas_endpoint=endpoint)

    endpoint = unique_name()
    deployed(False)[0].delay(1, "acme")
    new, h = deployed(True)
    with pytest.raises(NotIndexed):
        h.find(new, tenant="acme")
    h.sagas.reindex(new)
    assert [each.fields for each in h.find(new, tenant="acme")] == [{"tenant": "acme"}]


@pytest.mark.every_database
@pytest.mark.parametrize("when", ["pending", "live", "ended", "before another run"])
def test_erasing_removes_arguments_fields_and_results(harness, when):
    h, tenant = harness(order), unique_name()
    handle = order.apply_async([1, tenant], countdown=1 if when == "pending" else None)
    if when not in ("pending", "live"):
        handle.send(Webhook(charge_id=UUID(int=1)))
        handle.get()
    if when == "before another run":
        order.delay(1, tenant)
    h.instances.erase(order, 1)
    with pytest.raises(WorkflowFailed, match="erased"):
        handle.get()
    assert handle.fields == order.handle(1).fields == {}
    with h.engine.connect() as connection:
        for table in sa.inspect(connection).get_table_names():
            for row in connection.exec_driver_sql(f"SELECT * FROM {table}"):
                assert tenant not in repr([bytes(e) if type(e) is memoryview else e for e in row])


def in_a_step(ctx, flow) -> None:
    flow.set(stage="x")


@pytest.mark.parametrize(
    ("case", "said"),
    [("large", "limit"), ("object", 'field "x" cannot be stored'), ("step", "after the step")],
)
def test_a_field_that_cannot_be_kept_fails_with_the_cause(case, said):
    @workflow
    async def bad(flow: Flow) -> None:
        if case == "step":
            await flow.step(in_a_step, flow)
        flow.set(x="x" * 5000 if case == "large" else object())

    with Harness(bad, sagas_max_bytes=4000), pytest.raises((InvalidArgument, Unrecoverable)) as got:
        bad.delay()
    assert said in str(got.value)


def test_a_lookup_in_receives_must_be_declared():
    async def job(flow: Flow) -> None: ...

    with pytest.raises(DeclarationError, match='no lookup "charge"'):
        Harness(workflow(receives={Webhook: Lookup("charge", key="charge_id")})(job))
