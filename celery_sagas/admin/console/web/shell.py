"""A Flask app with the guards, the look and the error pages, waiting for its routes."""

import logging
import secrets
import uuid
from collections.abc import Callable, Mapping
from datetime import timezone, tzinfo
from typing import Any
from urllib.parse import quote, urlencode

from flask import Flask, Response, g, redirect, render_template, request
from jinja2 import ChoiceLoader, PackageLoader, StrictUndefined
from sqlalchemy.exc import DBAPIError
from werkzeug import Response as BaseResponse
from werkzeug.exceptions import HTTPException, RequestEntityTooLarge

from celery_sagas.admin.console.web import addresses, banners, display, passwords, sign_in
from celery_sagas.admin.console.web.guards import Access, guard, is_same_origin, wants_json
from celery_sagas.admin.console.web.outputs import Problem
from celery_sagas.api.errors import (
    ChangeRejected,
    InvalidArgument,
    NotFound,
    NotIndexed,
    SchemaError,
)
from celery_sagas.api.timeouts import SLEEP
from celery_sagas.operations.filters import with_zones
from celery_sagas.operations.passwords import masked, masked_headers
from celery_sagas.operations.times import parse_zone
from celery_sagas.store.faults import fault_of
from celery_sagas.timeouts.models import CANCELLED_SLEEP

logger = logging.getLogger("celery_sagas.console")
_PACKAGE = "celery_sagas.admin.console"

# Tabs and badges stop counting here, so that a page costs the same however much is stored.
COUNT_CAP = 1000
_NEEDS_NO_DATABASE = ("static", "api.openapi", sign_in.ENDPOINT, None)
_TYPED = ("at", "by", "payload", "body", "state", "result", "error", "reason")


def create_shell(
    package: str,
    title: Callable[[], str],
    access: Access,
    operations: Callable[[str], Any],
    sections: Mapping[str, tuple[str, Callable[[], int] | None]],
) -> Flask:
    """`operations` makes each request's `g.operations`, given the visitor's name.

    `sections` is the menu: a label, its path, and what counts the things there that need someone.
    Templates in `package` come first.
    """
    app = Flask(_PACKAGE)
    app.jinja_options = {
        "loader": ChoiceLoader([PackageLoader(package), PackageLoader(_PACKAGE)]),
        "undefined": StrictUndefined,
        "trim_blocks": True,
        "lstrip_blocks": True,
    }
    app.jinja_env.filters.update(display.FILTERS, masked=masked)
    app.jinja_env.filters["masked_headers"] = masked_headers
    app.jinja_env.tests["text"] = display.is_text
    app.jinja_env.globals.update(
        CANCELLED_SLEEP=CANCELLED_SLEEP,
        COUNT_CAP=COUNT_CAP,
        SLEEP=SLEEP,
        blueprints=app.blueprints,
        has_filters=_has_filters,
        back_to=addresses.back_to,
        here=addresses.here,
        link=addresses.link,
        new_form_id=secrets.token_urlsafe,
        query_string=addresses.query_string,
        navigation=lambda: _navigation(sections),
        sign_in_path=sign_in.PATH if access.secret else None,
        title=title,
    )
    app.register_error_handler(Exception, _explain)
    guard(app, access)
    addresses.carry_any_id(app)

    app.after_request(banners.keep_track)

    @app.before_request
    def prepare() -> BaseResponse | None:
        if request.endpoint in _NEEDS_NO_DATABASE:
            return None
        g.zone = None if wants_json() else _viewer_zone()
        if request.method == "GET" and g.zone and (address := _lasting_address()):
            return redirect(address)
        g.submission = _submission()
        g.operations = operations(g.actor)
        g.now = g.operations.now()
        return None

    return app


def page(template: str, status: int = 200, /, **context: Any) -> Response:
    html = display.readable(render_template(template, **context))
    return Response(html, status, mimetype="text/html")


def _lasting_address() -> str | None:
    """The page's address, if it must change to mean the same to anyone, and at any later time."""
    given = request.args.to_dict()
    lasting = with_zones(given, g.zone)
    if not banners.is_due():
        lasting.pop("done", None)
    if lasting == given:
        return None
    path = quote(request.script_root + request.path, errors="replace")
    return f"{path}?{urlencode(lasting, errors='replace')}".removesuffix("?")


def _submission() -> str | None:
    """An id that only the same form, sent again with the same values, shares."""
    if "form_id" not in request.form:
        return None
    return str(uuid.uuid5(uuid.NAMESPACE_URL, ascii((request.path, sorted(request.form.items())))))


def _has_filters() -> bool:
    views = ("status", "span", "limit", "after", "done", "zone", "in_traceback")
    return any(text.strip() for name, text in request.args.items() if name not in views)


def _navigation(sections: Mapping[str, tuple[str, Any]]) -> list[tuple[str, str, int]]:
    counting = "now" in g
    return [
        (label, path, count() if count and counting else 0)
        for label, (path, count) in sections.items()
    ]


def _viewer_zone() -> tzinfo:
    # A form names the zone that its page was shown in, which another tab may since have changed.
    name = request.values.get("zone") or request.cookies.get("sagas_zone", "UTC")
    try:
        return parse_zone(name)
    except InvalidArgument:
        return timezone.utc


def _explain(error: Exception) -> Response:
    status, text = _diagnose(error)
    if status >= 500:
        g.pop("now", None)  # The page must not ask the database again.
    if "actor" not in g and not isinstance(error, HTTPException):
        text = "Something went wrong. Sign in to see what."  # A cause names hosts and accounts.
    if wants_json():
        problem = Problem(error=text, reason=getattr(error, "reason", None))
        response = Response(problem.model_dump_json(), status, mimetype="application/json")
    else:
        response = page("error.html", status, status=status, text=text, typed=_typed(error))
    if isinstance(error, HTTPException):
        response.headers.extend(item for item in error.get_headers() if item[0] != "Content-Type")
    return response


def _typed(error: Exception) -> dict[str, str]:
    """What a refused form held, if it came from one of our own pages."""
    if "actor" not in g or isinstance(error, RequestEntityTooLarge) or not is_same_origin():
        return {}
    return {name: text for name in _TYPED if (text := request.form.get(name, "")).strip()}


def _diagnose(error: Exception) -> tuple[int, str]:
    if isinstance(error, HTTPException):
        return error.code or 500, error.description or error.name
    for kind, status in (
        (InvalidArgument, 422),
        (NotFound, 404),
        (ChangeRejected, 409),
        (NotIndexed, 409),
    ):
        if isinstance(error, kind):
            return status, str(error)
    if isinstance(error, SchemaError):
        return 503, str(error)
    passwords.log_failure(logger, f"{request.method} {request.path!r} failed", error)
    if isinstance(error, DBAPIError) or fault_of(error):
        return 503, f"The database failed: {passwords.cause(error)}"
    return 500, "Something went wrong. The server's log has the traceback."
