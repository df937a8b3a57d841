"""The app that the tests with a real worker deploy."""

from celery_sagas import Flow, Message, workflow


class Go(Message):
    pass


@workflow(receives=[Go])
async def order(flow: Flow, number: int) -> int:
    flow.set(stage="waiting")
    await flow.receive(Go)
    flow.set(stage="done")
    return 2 * number
