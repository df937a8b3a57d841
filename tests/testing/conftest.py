import pytest
from celery import Celery

from celery_sagas import Sagas
from tests.testing.shop import Purchase, Trial, noticed

pytestmark = pytest.mark.starts_early(wave=3)


@pytest.fixture
def app():
    with Celery("shop", broker="memory://", set_as_current=False) as app:
        yield app


@pytest.fixture
def sagas(app):
    sagas = Sagas(app)
    sagas.register(Trial, Purchase)
    sagas.handler(noticed)
    yield sagas
    sagas.close()
