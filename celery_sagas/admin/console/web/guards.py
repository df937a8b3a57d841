"""Who may reach the pages, and which requests may change something."""

import ipaddress
import secrets
from collections.abc import Collection
from dataclasses import dataclass, field
from urllib.parse import urlsplit

from flask import Flask, Response, g, request
from werkzeug.datastructures import WWWAuthenticate
from werkzeug.exceptions import (
    BadRequest,
    Forbidden,
    HTTPException,
    RequestEntityTooLarge,
    Unauthorized,
    UnsupportedMediaType,
)

from celery_sagas.admin.console.web import sign_in
from celery_sagas.admin.console.web.sign_in import Secret, same
from celery_sagas.api.errors import ConfigurationError

# Set by a site that mounts the pages. No header can set it: those keys all start with HTTP_.
OPERATOR = "celery_sagas.operator"
# A form spells a byte in up to three, so this fits the default limit on a payload, 1 MiB.
MAX_BODY_BYTES = 4 * 1024 * 1024

_NAMELESS = "console"
_CSRF_COOKIE = "sagas_csrf"
_BASIC = WWWAuthenticate("basic", {"realm": "sagas", "charset": "UTF-8"})
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
        "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
}


@dataclass(frozen=True)
class Access:
    """The rules for a request that no surrounding site has vouched for."""

    password: str | None = field(default=None, repr=False)
    allowed_hosts: Collection[str] = ()
    read_only: bool = False
    auth: bool = True
    # Stands in for a password. Only a command has one, since only a command can print its link.
    secret: Secret | None = None

    def __post_init__(self) -> None:
        if self.password is not None and not self.password.strip():
            raise ConfigurationError("The password is blank. Give a real one, or None.")
        if self.password is not None and self.auth is False:
            raise ConfigurationError("With auth=False nobody is asked for the password. Drop one.")


def is_loopback(host: str) -> bool:
    address = _ip_address(host)
    return address.is_loopback if address else host.lower() == "localhost"


def wants_json() -> bool:
    return request.path.startswith("/api/") and request.endpoint != "api.index"


def guard(app: Flask, access: Access) -> None:
    """Check every request. `g.actor` is set only for a visitor who may see what is stored."""
    app.config.update(MAX_CONTENT_LENGTH=MAX_BODY_BYTES, MAX_FORM_MEMORY_SIZE=MAX_BODY_BYTES)
    app.after_request(_finish)
    if access.secret:
        view = access.secret.sign_in
        app.add_url_rule(sign_in.PATH, sign_in.ENDPOINT, view, methods=["GET", "POST"])

    @app.before_request
    def admit() -> None:
        actor = request.environ.get(OPERATOR) or _authenticate(access)
        if actor is None and (access.password or not _is_open()):
            raise _refusal(access)
        # Signing in changes nothing that is stored, so it works when read-only.
        if actor is None or request.endpoint == sign_in.ENDPOINT:
            return
        g.actor, g.read_only = actor, access.read_only
        g.csrf_token = request.cookies.get(_CSRF_COOKIE) or secrets.token_urlsafe()
        if request.method not in ("GET", "HEAD", "OPTIONS"):
            _check_change()


def _authenticate(access: Access) -> str | None:
    """Return the name that history will record, or None for a visitor who has not signed in."""
    _check_host(access.allowed_hosts)
    if access.password:
        return _name_given_with(access.password)
    _check_local()
    if access.secret:
        name = _name_given_with(access.secret.text)
        return name or (_NAMELESS if access.secret.knows_browser() else None)
    return _NAMELESS if access.auth is False else None


def _name_given_with(password: str) -> str | None:
    login = request.authorization
    if login is None or login.type != "basic" or not same(login.password, password):
        return None
    return "".join(filter(str.isprintable, login.username or ""))[:100] or _NAMELESS


def _is_open() -> bool:
    """Say whether this machine may have the address without signing in, if no password is set.

    Nothing here may show what is stored: a proxy makes anyone seem to be on this machine.
    """
    return request.endpoint in ("static", sign_in.ENDPOINT)


def _refusal(access: Access) -> HTTPException:
    if access.password:
        return Unauthorized(
            "Sign in with your own name, which history records, and the console's password.",
            www_authenticate=_BASIC,
        )
    if not access.secret:
        return Forbidden(
            "These pages have no way to sign you in. Give them a password, mount them behind "
            "your site's login, or pass auth=False if a proxy signs people in."
        )
    if wants_json() or request.path == "/metrics":
        return Unauthorized(
            "Send your own name and, as the password, the secret that the command printed when "
            "it last started.",
            www_authenticate=_BASIC,
        )
    return Unauthorized(
        "Open the link that the command printed when it last started, or enter its secret. If you "
        "do so in another tab, you can reload this one to carry on.",
        www_authenticate=sign_in.CHALLENGE,
    )


def _check_local() -> None:
    # The command refuses to listen elsewhere, but another WSGI server would not know to.
    if not is_loopback(request.remote_addr or ""):
        raise Forbidden("Without a password, only this machine may connect. Set one.")


def _check_host(allowed: Collection[str]) -> None:
    """Refuse a name that someone else's DNS points here. A bare address cannot be pointed."""
    name = urlsplit(f"//{request.host}").hostname or ""
    names = {urlsplit(f"//{host}").hostname for host in allowed}
    if name != "localhost" and name not in names and not _ip_address(name):
        raise BadRequest(
            f"The host name {name!r} is not allowed. If it is yours, add it with --allowed-host."
        )


def _check_change() -> None:
    if g.read_only:
        raise Forbidden("This console is read-only, so nothing was changed.")
    if (request.content_length or 0) > MAX_BODY_BYTES:
        raise RequestEntityTooLarge(f"A request may have at most {MAX_BODY_BYTES:,} bytes.")
    if not is_same_origin():
        raise Forbidden("This request came from another site, so nothing was changed.")
    if request.path.startswith("/api/"):
        # A browser sends this type across sites only after asking, and we never say yes.
        if not request.is_json:
            raise UnsupportedMediaType("Send the header Content-Type: application/json.")
    elif not same(request.form.get("csrf_token"), g.csrf_token):
        raise Forbidden("The form has expired, so nothing was changed. Reload its page.")


def is_same_origin() -> bool:
    # Cookies ignore ports, so a token alone would trust every other server on localhost.
    if site := request.headers.get("Sec-Fetch-Site"):
        return site in ("same-origin", "none")
    return request.origin is None or request.origin.partition("://")[2] == request.host


def _finish(response: Response) -> Response:
    response.headers.update(_HEADERS)
    # Behind a TLS proxy, the scheme and host that the router knows are not the visitor's.
    if response.status_code == 308:
        response.location = "/" + response.location.removeprefix(request.host_url).lstrip("/")
    if request.endpoint != "static":
        response.headers["Cache-Control"] = "no-store"
    if "csrf_token" in g and response.mimetype == "text/html":
        response.set_cookie(
            _CSRF_COOKIE,
            g.csrf_token,
            path=request.script_root or "/",
            httponly=True,
            samesite="Lax",
            secure=request.is_secure,
        )
    return response


def _ip_address(text: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(text)
    except ValueError:
        return None
