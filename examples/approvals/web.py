"""The web front. A real one takes the voter from its sign-in, and checks webhooks' signatures."""

from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse

from celery_sagas import AskFailed, AskTimeout, InvalidArgument, Rejected
from examples.approvals.app import sagas
from examples.approvals.saga import Approval, Counted, InvoiceVoided, Requested, Vote

api = FastAPI(title="Approvals")
STATUS = {Rejected: 409, AskFailed: 409, InvalidArgument: 422, AskTimeout: 503}


def explain(request: Request, error: Exception) -> JSONResponse:
    return JSONResponse({"detail": str(error)}, STATUS[type(error)])


for kind in STATUS:
    api.add_exception_handler(kind, explain)


@api.post("/approvals", status_code=201)
async def request_approval(requested: Requested) -> Approval | None:
    await sagas.aio.ask(requested, timeout=5)
    return await sagas.aio.state(Approval, requested.id)


@api.post("/votes")
async def vote(vote: Vote) -> Counted:
    return await sagas.aio.ask(vote, Counted, timeout=5)


@api.get("/inbox/{user}")
async def inbox(user: str, after: str | None = None) -> list[Approval]:
    return await sagas.aio.find(Approval, waiting_for=user, limit=50, after=after)


@api.post("/webhooks/voided", status_code=202)
async def voided(message: InvoiceVoided) -> None:
    await sagas.aio.send(message)
