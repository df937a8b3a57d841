"""A Django site with the console mounted. It prints what each visitor got, as JSON."""

import json
import sys

import django
from django.conf import settings

apps = ["auth", "contenttypes", "sessions"]
settings.configure(
    SECRET_KEY="test",
    ALLOWED_HOSTS=["testserver"],
    ROOT_URLCONF=__name__,
    INSTALLED_APPS=[f"django.contrib.{name}" for name in apps],
    DATABASES={
        "default": {
            "ENGINE": "django.db.backends.sqlite3",
            "NAME": ":memory:",
            "ATOMIC_REQUESTS": True,
        }
    },
    MIDDLEWARE=[
        "django.contrib.sessions.middleware.SessionMiddleware",
        "django.middleware.csrf.CsrfViewMiddleware",
        "django.contrib.auth.middleware.AuthenticationMiddleware",
    ],
)
django.setup()
urlpatterns = []


def main(timeout_id):
    from django.contrib.auth.models import User
    from django.core.management import call_command
    from django.test import Client
    from django.urls import path

    from celery_sagas.console import create_console, django_urls
    from tests.support.app import sagas

    urlpatterns.append(path("ops/sagas/", django_urls(create_console(sagas))))
    call_command("migrate", verbosity=0)
    client, url = Client(enforce_csrf_checks=True), f"/ops/sagas/timeouts/{timeout_id}"
    seen = {"anonymous": client.get(url)["Location"]}
    client.force_login(User.objects.create_user("bob", is_staff=True))
    seen["staff"] = client.get(url).status_code
    client.force_login(User.objects.create_superuser("ann"))
    seen["page"] = client.get(url).text
    seen["stylesheet"] = client.get("/ops/sagas/static/console.css")["Content-Type"]
    form = {"action": "reschedule", "by": "1d"}
    seen["no token"] = client.post(url, form).status_code
    token = client.cookies["sagas_csrf"].value
    seen["change"] = client.post(url, {**form, "csrf_token": token})["Location"]
    print(json.dumps(seen))


if __name__ == "__main__":
    main(sys.argv[1])
