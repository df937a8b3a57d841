"""What TaskFailed says of an exception that Celery cannot pass on as it is."""

import pytest

from tests.broker.app import Ask, Asker
from tests.support.servers import fresh_database, server_url
from tests.support.site import deployed

TEXTS = {
    "Declined": "Declined: card 7 has expired",
    "Locked": "Locked: card 7 is in use",
    "Local": "Local: 'card 7'",
    "Speechless": "Speechless: (its __str__ raised ValueError)",
}


@pytest.fixture(scope="module", params=["worker", "eager"])
def site(request, tmp_path_factory):
    eager = request.param == "eager"
    broker_url = "memory://" if eager else server_url("redis")
    with (
        fresh_database("sqlite", tmp_path_factory.mktemp("errors")) as url,
        deployed("tests.broker.app", url, broker_url, task_always_eager=eager) as site,
    ):
        if not eager:
            site.worker(concurrency=1)
        yield site


@pytest.mark.parametrize("name", TEXTS)
def test_the_exception_keeps_its_class_text_and_traceback(site, name):
    site.sagas.send(Ask(key=name, error=name))

    error = site.wait_until(lambda: getattr(site.sagas.state(Asker, name), "outcome", None))

    assert error.partition("\n")[0] == TEXTS[name]
    assert "raise ERRORS[name]()" in error
