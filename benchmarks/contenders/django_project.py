"""A Django project in one file, on the trial's PostgreSQL database."""

import django
from django.conf import settings
from django.db import models

from benchmarks.contenders import tables
from benchmarks.contenders.celery_app import app, trial

url = tables.engine.url
settings.configure(
    USE_TZ=True,
    INSTALLED_APPS=["celery_sagas.contrib.django"] if trial.contender == "django_sagas" else [],
    DATABASES={
        "default": {
            "ENGINE": "django.db.backends.postgresql",
            "NAME": url.database,
            "USER": url.username,
            "PASSWORD": url.password,
            "HOST": url.host,
            "PORT": url.port,
        }
    },
)
app.set_default()
django.setup()


class LedgerEntry(models.Model):
    number = models.CharField(max_length=40)

    class Meta:
        app_label = "benchmarks"
        db_table = tables.ledger.name
