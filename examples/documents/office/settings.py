import os
from pathlib import Path

HERE = Path(__file__).parents[1]

DEBUG = True
SECRET_KEY = "only an example"
ROOT_URLCONF = "office.urls"
INSTALLED_APPS = ["django.contrib.staticfiles", "celery_sagas.contrib.django", "documents"]
MIDDLEWARE = ["django.middleware.csrf.CsrfViewMiddleware"]
TEMPLATES = [{"BACKEND": "django.template.backends.django.DjangoTemplates", "APP_DIRS": True}]
STATIC_URL = "static/"
MEDIA_ROOT = HERE / "media"
# The web process and the worker both write.
SQLITE = {"NAME": HERE / "office.sqlite3", "OPTIONS": {"transaction_mode": "IMMEDIATE"}}
DATABASES = {"default": {"ENGINE": "django.db.backends.sqlite3", **SQLITE}}

CELERY_BROKER_URL = os.environ.get("BROKER_URL", "redis://localhost")
