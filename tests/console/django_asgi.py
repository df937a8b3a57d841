"""A Django site with the console mounted, served by uvicorn on a port that it prints."""

import socket

import uvicorn
from django.conf import settings
from django.core.asgi import get_asgi_application
from django.urls import path

from celery_sagas.console import create_console, django_urls
from tests.support.app import sagas

if __name__ == "__main__":
    settings.configure(
        SECRET_KEY="test",
        ALLOWED_HOSTS=["127.0.0.1"],
        ROOT_URLCONF=__name__,
        MIDDLEWARE=[
            "django.middleware.common.CommonMiddleware",
            "django.middleware.csrf.CsrfViewMiddleware",
        ],
    )
    application = get_asgi_application()
    urlpatterns = [path("ops/", django_urls(create_console(sagas), operator=lambda _: "änn"))]
    with socket.create_server(("127.0.0.1", 0)) as listening:
        print(f"The site is at http://127.0.0.1:{listening.getsockname()[1]}/ ", flush=True)
        uvicorn.Server(uvicorn.Config(application, lifespan="off")).run([listening])
