import asyncio
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Annotated, Any

from fastapi import Depends, FastAPI, HTTPException, Path, Request
from sqlalchemy.exc import IntegrityError
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine

from examples.fastapi_app.app import sagas
from examples.fastapi_app.seats import Base, Booking, SeatHeld, SeatHold, SeatPaid


@asynccontextmanager
async def lifespan(api: FastAPI) -> AsyncIterator[dict[str, Any]]:
    url = os.environ.get("ASYNC_DATABASE_URL", "sqlite+aiosqlite:///seats.sqlite3")
    engine = create_async_engine(url)
    # A real deployment migrates before it starts its processes.
    await asyncio.to_thread(sagas.migrate)
    async with engine.begin() as connection:
        await connection.run_sync(Base.metadata.create_all)
    yield {"engine": engine}
    await engine.dispose()


async def new_session(request: Request) -> AsyncIterator[AsyncSession]:
    async with AsyncSession(request.state.engine) as session:
        yield session


api = FastAPI(lifespan=lifespan)
Session = Annotated[AsyncSession, Depends(new_session)]
Seat = Annotated[str, Path(pattern=r"^[0-9]{1,3}[A-Z]$")]


@api.post("/seats/{seat}", status_code=201)
async def hold(seat: Seat, session: Session) -> dict[str, str]:
    session.add(Booking(seat=seat))
    await sagas.aio.send(SeatHeld(seat=seat), session=session)
    try:
        await session.commit()
    except IntegrityError:
        # The message is rolled back with the booking.
        raise HTTPException(409, "That seat is taken.") from None
    return {"seat": seat}


@api.post("/seats/{seat}/payment", status_code=202)
async def pay(seat: Seat, session: Session) -> dict[str, str]:
    booking = await session.get(Booking, seat)
    if booking is None or booking.paid:
        raise HTTPException(409, "That seat is not being held.")
    await sagas.aio.send(SeatPaid(seat=seat))
    return {"seat": seat}


@api.get("/seats/{seat}")
async def show(seat: Seat, session: Session) -> dict[str, Any]:
    booking, state = await session.get(Booking, seat), await sagas.aio.state(SeatHold, seat)
    status = "free" if booking is None else "paid" if booking.paid else "held"
    return {"status": status, "until": state and state.until}
