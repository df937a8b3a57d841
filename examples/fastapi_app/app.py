import os

from celery import Celery

from celery_sagas import Sagas
from examples.fastapi_app.seats import SeatHold

app = Celery("seats", broker=os.environ.get("BROKER_URL", "redis://localhost"))
# The synchronous driver, which workers use. The web process reaches the same file by aiosqlite.
app.conf.sagas_database_url = os.environ.get("DATABASE_URL", "sqlite:///seats.sqlite3")
sagas = Sagas(app)
sagas.register(SeatHold)
