from celery_sagas import Abort, Flow, Message, RetryPolicy, workflow
from tests.contrib.tenant_project.celery import note, note_again


class Begin(Message):
    tenant: str


class BeginChild(Message):
    tenant: str


@workflow(key="tenant")
async def child(flow: Flow, begin: BeginChild) -> None:
    await flow.call(note.si(f"{begin.tenant} child"))


@workflow(key="tenant")
async def parent(flow: Flow, begin: Begin) -> None:
    await flow.sleep(0.1)
    await flow.call(note.si(f"{begin.tenant} call"), undo=note.si(f"{begin.tenant} undo"))
    await flow.call(note_again.si(f"{begin.tenant} retry"), retry=RetryPolicy(delay=0.1))
    await flow.call(BeginChild(tenant=begin.tenant))
    raise Abort
