"""The invoice's app, with a workflow that is started by `delay` and found by a field."""

from benchmarks.contenders.sagas import app, issue, pay, prepare, sagas, stored, worker_command
from celery_sagas import Flow

__all__ = ["app", "issue", "pay", "prepare", "stored", "worker_command"]


@sagas.workflow(key="number", lookups="code")
async def delivery(flow: Flow, number: str, waits: bool) -> str:
    flow.set(code=code_of(number))
    if waits:
        await flow.sleep(30 * 86_400)
    return number


def code_of(number: str) -> str:
    return f"P-{number}"
