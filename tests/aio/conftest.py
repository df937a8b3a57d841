"""Tests share a database for each async driver, and each has an endpoint of its own in it."""

import asyncio

import pytest
import sqlalchemy as sa
from sqlalchemy.ext.asyncio import create_async_engine

from tests.engine.parts import Open, diary
from tests.support.driven import Driven, migrated_database
from tests.support.servers import unique_name

DRIVERS = {
    "aiosqlite": "sqlite",
    "asyncpg": "postgresql",
    "psycopg_async": "postgresql",
    "aiomysql": "mysql",
    "asyncmy": "mysql",
}


class Scene(Driven):
    """An endpoint on the synchronous driver, and the application's async engine beside it."""

    def __init__(self, url, driver, ledger):
        self.Diary = diary()
        super().__init__(url, self.Diary)
        self.url, self.ledger = url, ledger
        self.async_url = sa.make_url(url).set(drivername=f"{DRIVERS[driver]}+{driver}")
        self.on_the_loop = []
        sa.event.listen(self.engine, "checkout", self._note_if_on_the_loop)

    def play(self, story, **options):
        """Run `story(engine)`. Our own connections block, so none may be used on its loop."""

        async def main():
            engine = create_async_engine(self.async_url, **options)
            try:
                return await story(engine)
            finally:
                await engine.dispose()

        result = asyncio.run(main())
        assert self.on_the_loop == []
        return result

    def own_write(self):
        return sa.text(f"INSERT INTO {self.ledger} VALUES ('{unique_name()}')")

    def a_timeout(self):
        self.run(Open(after=1000))
        self.publisher.wakes = 0
        return self.timeouts.list()[0]

    def _note_if_on_the_loop(self, *_):
        self.on_the_loop += filter(None, [asyncio._get_running_loop()])


@pytest.fixture(scope="package", params=DRIVERS)
def stack(request, tmp_path_factory):
    with migrated_database(DRIVERS[request.param], tmp_path_factory.mktemp("aio")) as url:
        with sa.create_engine(url, poolclass=sa.NullPool).begin() as connection:
            connection.exec_driver_sql("CREATE TABLE ledger (entry VARCHAR(50) PRIMARY KEY)")
        yield url, request.param, "ledger"


@pytest.fixture
def scene(stack):
    yield (made := Scene(*stack))
    made.sagas.close()
