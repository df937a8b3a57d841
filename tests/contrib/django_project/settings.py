import json
import os
import sys

import sqlalchemy as sa

url = sa.make_url(os.environ["DEPOT_DATABASE"])
driver = url.get_driver_name()
if driver == "psycopg2":
    sys.modules["psycopg"] = None
if driver == "pymysql":
    import pymysql

    pymysql.install_as_MySQLdb()

main = {
    "ENGINE": "django.db.backends." + url.get_backend_name().replace("sqlite", "sqlite3"),
    "NAME": url.database,
    "USER": url.username or "",
    "PASSWORD": url.password or "",
    "HOST": url.host or "",
    "PORT": url.port or "",
    "OPTIONS": {"init_command": "SET time_zone = '-05:00'"} if "mysql" in driver else {},
    "TEST": {"NAME": f"{url.database}_test", "CHARSET": "utf8mb4" if "mysql" in driver else None},
}
main["OPTIONS"] |= json.loads(os.environ.get("DEPOT_OPTIONS", "{}"))
DATABASES = {"default": main, "other": {"ENGINE": "django.db.backends.sqlite3", "NAME": ":memory:"}}
# No connection here is in UTC.
TIME_ZONE = "America/New_York"
USE_TZ = driver == "psycopg2"
if USE_TZ:
    main["TIME_ZONE"] = "Asia/Tokyo"

SECRET_KEY = "for tests"
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"
INSTALLED_APPS = ["celery_sagas.contrib.django", "tests.contrib.django_project.depot"]
CELERY_BROKER_URL = "memory://"
CELERY_SAGAS_IMMEDIATE_RETRIES = 0
CELERY_SAGAS_RETRY_DELAYS = ()
globals().update(json.loads(os.environ.get("DEPOT_SETTINGS", "{}")))

from tests.contrib.django_project import celery  # noqa: E402, F401
