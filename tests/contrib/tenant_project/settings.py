import json
import os

import sqlalchemy as sa

url = sa.make_url(os.environ["TENANTS_DATABASE"])
DATABASES = {
    "default": {
        "ENGINE": "django_tenants.postgresql_backend",
        "NAME": url.database,
        "USER": url.username,
        "PASSWORD": url.password or "",
        "HOST": url.host,
        "PORT": url.port or "",
    }
}
DATABASE_ROUTERS = ["django_tenants.routers.TenantSyncRouter"]
SHARED_APPS = ["django_tenants", "celery_sagas.contrib.django", "tests.contrib.tenant_project"]
TENANT_APPS = ["django.contrib.contenttypes"]
INSTALLED_APPS = SHARED_APPS + TENANT_APPS
TENANT_MODEL, TENANT_DOMAIN_MODEL = "tenant_project.Tenant", "tenant_project.Domain"
SECRET_KEY = "for tests"
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"
globals().update(
    {f"CELERY_{k.upper()}": v for k, v in json.loads(os.environ["TENANTS_CELERY"]).items()}
)

from tests.contrib.tenant_project import celery  # noqa: E402, F401
