import uuid
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from tests.calls.conftest import harness, url
from tests.services.apps import Note
from tests.support.brokers import fresh_endpoint
from tests.support.servers import fresh_database, server_url
from tests.support.site import deployed
from tests.tasks.work import Journal

__all__ = ["harness", "url"]

SETUPS = {
    "one database": ("redis", ["postgresql"]),
    "two databases": ("rabbitmq", ["postgresql", "mysql"]),
}


@pytest.fixture(scope="package", params=SETUPS)
def firm(request, tmp_path_factory):
    broker, kinds = SETUPS[request.param]
    broker_url, folder = server_url(broker), str(tmp_path_factory.mktemp("journal"))
    with ExitStack() as stack:
        databases = [stack.enter_context(fresh_database(kind)) for kind in kinds]
        names = [stack.enter_context(fresh_endpoint(broker_url)) for _ in range(2)]

        def start(role, index, routes):
            site = deployed(
                "tests.services.apps",
                databases[index],
                broker_url,
                role=role,
                journal=folder,
                sagas_endpoint=names[index],
                sagas_routes=routes,
                sagas_retry_delays=[],
                sagas_propagate_headers=["tenant"],
            )
            return stack.enter_context(site)

        shop = start("shop", 0, {"Reserve": [names[1]], "OrderPlaced": [names[1]]})
        warehouse = start("warehouse", -1, {})
        for worker in [site.worker(concurrency=1, wait=False) for site in (shop, warehouse)]:
            worker.process.wait_ready()
        journal = Journal(folder)

        def notes(text, count=1):
            def enough():
                return len(found := journal.entries(text)) >= count and found

            return warehouse.wait_until(enough, f"{count} of {text}")

        def settle():
            """Wait until the warehouse has handled all that reached its queue before now."""
            marker = uuid.uuid4().hex
            shop.sagas.send(Note(text=marker), to=warehouse.endpoint)
            notes(marker)

        yield SimpleNamespace(
            shop=shop, warehouse=warehouse, notes=notes, settle=settle, url=broker_url
        )


@pytest.fixture
def key():
    return uuid.uuid4().hex
