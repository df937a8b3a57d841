from io import BytesIO
from urllib.error import HTTPError

from celery_sagas.testing import Harness
from examples.recipes import limited_api
from examples.recipes.limited_api import push_contact, sagas, sync


def test_a_429_holds_back_only_its_own_tenant(monkeypatch):
    requests = []

    def answer(request, timeout):
        requests.append((request.full_url.split("/")[3], (h.now - began).total_seconds()))
        if len(requests) == 1:
            raise HTTPError(request.full_url, 429, "Too many", {"Retry-After": "20"}, None)
        return BytesIO()

    monkeypatch.setattr(limited_api, "urlopen", answer)
    with Harness(sagas) as h:
        began = h.now
        h.stub(push_contact, returns=push_contact)
        sync("acme", [1, 2])
        sync("zenith", [1, 2])
        h.advance(60)

    assert requests == [
        ("acme", 0),
        ("zenith", 0.02),
        ("zenith", 0.22),
        ("acme", 20),
        ("acme", 20.2),
    ]
