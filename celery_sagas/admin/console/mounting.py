"""Serve the console or the monitor inside a Django or Flask site, behind that site's login."""

import io
from collections.abc import Callable
from typing import Any
from urllib.parse import urlencode

from flask import Flask, abort, request
from werkzeug import Response

from celery_sagas.admin.console.web.guards import MAX_BODY_BYTES, OPERATOR

_REFUSAL = "Your account may not use the saga console."


def mount_in_flask(
    site: Flask, console: Flask, *, operator: Callable[[], str | None], prefix: str = "/sagas"
) -> None:
    """Serve `console` under `prefix`, to those for whom `operator()` returns a name.

    History records that name. To send someone to a login page, `operator` calls
    `flask.abort(flask.redirect(...))`.
    """

    def view(rest: str = "") -> Response:
        name = operator() or abort(403, _REFUSAL)
        return _forward(
            console, request.environ, request.script_root + request.path, rest, name, _flask_body()
        )

    root = f"/{prefix.strip('/')}".rstrip("/")
    endpoint = f"celery_sagas{root.replace('/', '_').replace('.', '_')}"
    for rule in (f"{root}/", f"{root}/<path:rest>"):
        site.add_url_rule(rule, endpoint, view, methods=["GET", "POST"])
    # The console checks its own forms, which carry no token that Flask-WTF would know.
    if csrf := site.extensions.get("csrf"):
        csrf.exempt(view)


def django_urls(console: Flask, *, operator: Callable[[Any], str | None] | None = None) -> Any:
    """Mount a console in a Django site, as in ``path("sagas/", django_urls(console))``.

    ``operator(request)`` returns the name that the history records, or None to refuse the visitor.
    Without it, active superusers are let in. Anyone who is not logged in is sent to the login page.
    """
    from django.conf import settings
    from django.db import transaction
    from django.http import HttpResponse
    from django.urls import include, re_path
    from django.views.decorators.csrf import csrf_exempt

    def view(visit: Any, rest: str) -> Any:
        name = (operator or _superuser)(visit)
        if not name:
            return _refuse_in_django(visit)
        environ = {
            **visit.META,
            "HTTP_HOST": visit.get_host(),
            # Under ASGI, META holds it decoded.
            "QUERY_STRING": visit.GET.urlencode(),
            "wsgi.url_scheme": visit.scheme,
        }
        answer = _forward(console, environ, visit.path, rest, name, visit.read(MAX_BODY_BYTES + 1))
        cookies = answer.headers.getlist("Set-Cookie")
        answer.headers.remove("Set-Cookie")
        response = HttpResponse(answer.data, status=answer.status_code, headers=answer.headers)
        for cookie in cookies:
            response.cookies.load(cookie)
        return response

    # Bulk changes commit batch by batch, and the console checks its own forms.
    for alias in settings.DATABASES:
        view = transaction.non_atomic_requests(alias)(view)
    return include(([re_path(r"^(?P<rest>.*)\Z", csrf_exempt(view), name="console")], "sagas"))


def _superuser(visit: Any) -> str | None:
    user = visit.user
    return str(user.get_username()) if user.is_active and user.is_superuser else None


def _refuse_in_django(visit: Any) -> Any:
    from django.core.exceptions import PermissionDenied

    if hasattr(visit, "user") and not visit.user.is_authenticated:
        from django.contrib.auth.views import redirect_to_login

        return redirect_to_login(visit.get_full_path())
    raise PermissionDenied(_REFUSAL)


def _flask_body() -> bytes:
    # The site's own hooks may have read the form already, and with it the stream.
    if request.mimetype == "application/x-www-form-urlencoded":
        request.max_form_memory_size = request.max_content_length = MAX_BODY_BYTES
        return urlencode(list(request.form.items(multi=True))).encode()
    request.max_content_length = MAX_BODY_BYTES
    return request.get_data()


def _forward(
    console: Flask, environ: dict[str, Any], path: str, rest: str, name: str, body: bytes
) -> Response:
    root = path.removesuffix(rest).rstrip("/")
    inner = {
        **environ,
        OPERATOR: name,
        # WSGI carries a path's bytes as Latin-1.
        "SCRIPT_NAME": root.encode().decode("latin-1"),
        "PATH_INFO": f"/{rest}".encode().decode("latin-1"),
        "CONTENT_LENGTH": str(len(body)),
        "wsgi.input": io.BytesIO(body),
    }
    return Response.from_app(console, inner, buffered=True)
