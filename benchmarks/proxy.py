"""A proxy in front of PostgreSQL that notes round trips, whichever driver or cursor makes them."""

import asyncio
import threading
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field

import sqlalchemy as sa

HOST = "127.0.0.1"
# Replies are held this long, so that requests which do not wait for each other count as one trip.
_LATENCY = 0.003
# The protocol's CommandComplete message for a COMMIT.
_COMMITTED = b"C\x00\x00\x00\x0bCOMMIT\x00"


@dataclass
class Trip:
    """All that a client sent before it heard back."""

    answered: bool = False
    committed: bool = False
    statements: list[str] = field(default_factory=list)


class _Requests:
    """Reads one client's side of PostgreSQL's protocol, for the SQL that it runs."""

    def __init__(self) -> None:
        # Only the first message has no letter before its length, so it is given one.
        self._unread = b"_"
        self._prepared: dict[bytes, bytes] = {}

    def statements_in(self, data: bytes) -> Iterator[str]:
        self._unread += data
        while 5 <= len(self._unread) > (length := int.from_bytes(self._unread[1:5], "big")):
            letter, fields = self._unread[:1], self._unread[5 : length + 1].split(b"\0", 2)
            self._unread = self._unread[length + 1 :]
            if letter == b"P":
                self._prepared[fields[0]] = fields[1]
            elif letter in b"BQ":
                sql = self._prepared[fields[1]] if letter == b"B" else fields[0]
                yield from filter(str.strip, sql.decode().split(";"))


class CountingProxy:
    """Serves `url` until this process ends, adding to `trips` for all its connections."""

    def __init__(self, database_url: str) -> None:
        self.trips: list[Trip] = []
        self._target = sa.make_url(database_url)
        loop = asyncio.new_event_loop()
        self._server = loop.run_until_complete(asyncio.start_server(self._serve, HOST, 0))
        threading.Thread(target=loop.run_forever, daemon=True).start()
        url = self._target.set(host=HOST, port=self._server.sockets[0].getsockname()[1])
        readable = url.update_query_dict({"sslmode": "disable", "gssencmode": "disable"})
        self.url = readable.render_as_string(hide_password=False)

    async def _serve(self, client: asyncio.StreamReader, to_client: asyncio.StreamWriter) -> None:
        address = (self._target.host or HOST, self._target.port or 5432)
        server, to_server = await asyncio.open_connection(*address)
        trip, reader = Trip(answered=True), _Requests()

        async def requests() -> None:
            nonlocal trip
            while data := await client.read(1 << 16):
                if trip.answered:
                    trip = Trip()
                    self.trips.append(trip)
                trip.statements += reader.statements_in(data)
                to_server.write(data)

        async def replies() -> None:
            while data := await server.read(1 << 16):
                if not trip.answered:
                    await asyncio.sleep(_LATENCY)
                trip.answered = True
                trip.committed |= _COMMITTED in data
                to_client.write(data)

        async def relay(direction, writer: asyncio.StreamWriter) -> None:
            with suppress(OSError):
                await direction()
            writer.close()

        await asyncio.gather(relay(requests, to_server), relay(replies, to_client))
