"""The Celery app. Run its `sagas migrate` command once, then a worker."""

import os

from celery import Celery

from celery_sagas import Sagas
from examples.checkout.workflow import checkout

app = Celery("shop", broker="redis://localhost")
app.conf.sagas_database_url = os.environ.get("DATABASE_URL", "sqlite:///shop.sqlite3")
sagas = Sagas(app)
sagas.register(checkout)
