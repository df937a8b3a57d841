"""The work of `stored_features`, and more that uses what format 3 added."""

from datetime import timedelta

from celery import signature

from celery_sagas import RetryPolicy, workflow
from celery_sagas.tasks.inline import InlineRows
from tests.release import stored_features


@workflow(key="item", lookups="stage")
async def pricing(flow, item: str, inline: bool) -> int:
    flow.set(stage=f"pricing {item}")
    policy = RetryPolicy(attempts=2, delay=3600)
    return await flow.call(signature("price", [item]), returns=int, retry=policy, inline=inline)


def harness(url, **options):
    return stored_features.harness(url, pricing, **options)


def begin(h):
    stored_features.begin(h)
    h.stub("price", returns=3)
    pricing.apply_async(["done", False], task_id="done")
    h.stub("price", raises=ConnectionError("no route"))
    pricing.apply_async(["retrying", False], task_id="retrying")
    pricing.apply_async(["delayed", False], task_id="delayed", countdown=3600)
    h.sagas.enqueue(signature("digest"), unique="digest", debounce=3600)
    # As a worker stores it. A harness would publish it.
    h._runtime.runs_inline = True
    pricing.apply_async(["inline", True], task_id="inline")


def finish(h):
    ids = "done", "retrying", "delayed", "inline"
    handles = [pricing.handle(id=id) for id in ids]
    assert [each.status for each in handles] == ["completed", "live", "pending", "live"]
    assert [each.key for each in h.find(pricing, stage="pricing inline")] == ["inline"]
    # A worker takes the inline call and dies, so the task's next run goes through the broker.
    with h._runtime.transaction() as store:
        taken, _ = InlineRows(store.sql).take("token", "w1", 16, timedelta(seconds=1))
    assert [job.name for job in taken] == ["price"]
    h.stub("price", returns=5), h.stub("digest", returns=None)
    stored_features.finish(h)
    assert [each.result for each in handles] == [3, 5, 5, 5]
    assert [each.name for each in h.tasks].count("digest") == 1
