"""Never run: `test_docs` has `mypy --strict` check what is inferred here."""

from datetime import datetime
from typing import Any

from typing_extensions import assert_type

from celery_sagas import Context, Flow, Handle, Message, Saga, Sagas
from celery_sagas.testing import Harness

sagas = Sagas()


class Placed(Message):
    order: str


class Counted(Message):
    order: str


class Approval(Saga, key="order", lookups="order"):
    order: str


def save(ctx: Context, order: str, *, twice: bool = False) -> datetime:
    return ctx.now


async def helper(flow: Flow) -> bytes:
    return b""


@sagas.workflow(key="order", receives=[Counted])
async def checkout(flow: Flow, placed: Placed) -> str:
    assert_type(await flow.call(placed), Any)
    assert_type(await flow.call(placed, returns=list[int]), list[int])
    assert_type(await flow.receive(Counted), Counted)
    assert_type(await flow.receive(Counted, timeout=5), Counted | None)
    assert_type(await flow.step(save, "7", twice=True), datetime)
    await flow.step(save, 7)  # type: ignore[arg-type]
    number, counted = flow.call(placed, returns=int), flow.receive(Counted)
    assert_type(await flow.gather(number, counted, helper(flow)), tuple[int, Counted, bytes])
    assert_type(await flow.gather(*[helper(flow) for _ in range(9)]), tuple[bytes, ...])
    assert_type(await flow.first(counted, flow.sleep(1)), Counted | None)
    four = await flow.first(number, counted, helper(flow), flow.sleep(1))
    assert_type(four, int | Counted | bytes | None)
    return assert_type(await checkout(flow, placed), str)


async def ask_and_find(harness: Harness, placed: Placed) -> None:
    assert_type(sagas.ask(placed, Counted), Counted)
    assert_type(await sagas.aio.ask(placed, Counted), Counted)
    assert_type(harness.ask(placed, Counted), Counted)
    assert_type(sagas.ask(placed), None)
    assert_type(sagas.find(Approval, order="7"), list[Approval])
    assert_type(await sagas.aio.find(Approval, order="7"), list[Approval])
    assert_type(harness.find(Approval, order="7"), list[Approval])
    assert_type(sagas.state(Approval, "7"), Approval | None)


async def a_workflow_stands_for_a_saga_class(harness: Harness) -> None:
    states = (
        sagas.state(checkout, 7),
        await sagas.aio.state(checkout, 7),
        harness.state(checkout, 7),
    )
    assert_type([each.flow_waits for each in states if each], list[list[str]])
    sagas.timeouts.list(saga=checkout)
    sagas.calls.list(saga=checkout)
    sagas.instances.list(saga=checkout)
    sagas.instances.pause(checkout, "7")
    sagas.reindex(checkout)
    Harness(checkout, Approval)


@sagas.workflow
async def add(flow: Flow, x: int, *, y: int = 0) -> int:
    return x + y


async def a_workflow_is_used_like_a_task(placed: Placed) -> None:
    assert_type(add.delay(1, y=2).get(), int)
    add.delay("1")  # type: ignore[arg-type]
    add.delay(1, z=2)  # type: ignore[call-arg]
    assert_type(checkout.delay(placed), Handle[str])
    assert_type(add.apply_async([1]), Handle[int])
    assert_type(await (await add.aio.delay(1)).aio.get(), int)
    assert_type(sagas.find(add, stage="x"), list[Handle[int]])
