"""Sign browsers in with the link that a command prints when it has no password."""

import hashlib
import hmac
import secrets
import threading
from dataclasses import dataclass, field

from flask import make_response, redirect, render_template, request
from werkzeug import Response
from werkzeug.datastructures import WWWAuthenticate

PATH = "/sign-in"
ENDPOINT = "sign_in"
# A browser has no dialog for this scheme, so it shows our page, which says what to do.
CHALLENGE = WWWAuthenticate("cookie", {"realm": "sagas"})


def _random() -> str:
    # A terminal would leave a last "-" or "_" out of the link.
    return secrets.token_hex(24)


@dataclass(frozen=True)
class Secret:
    """What lets visitors in until this process ends."""

    text: str = field(default_factory=_random, repr=False)
    # Browsers write each address to their history, so the link holds a value that works once.
    _ticket: str = field(default_factory=_random, repr=False)
    _ticket_spent: threading.Event = field(default_factory=threading.Event, repr=False)
    # Browsers send a cookie to every port of a host, so the secret itself is never put in one.
    _cookie: str = field(default_factory=_random, repr=False)

    def link(self, url: str) -> str:
        """Put the ticket after "#", which reaches no access log or Referer header."""
        return f"{url.rstrip('/')}{PATH}#{self._ticket}"

    def knows_browser(self) -> bool:
        """Say whether this request comes from a browser that has signed in."""
        return same(request.cookies.get(_cookie_name()), self._cookie)

    def sign_in(self) -> Response:
        """Show the form that the link submits, or give a cookie in exchange for the secret."""
        posted = request.method == "POST"
        if not (posted and self._accepts(request.form.get("secret", "").strip())):
            form = make_response(render_template("sign_in.html", refused=posted), 401)
            form.www_authenticate = CHALLENGE
            return form
        # Whatever was posted: a browser without JavaScript has opened the link and not used it.
        self._ticket_spent.set()
        response = redirect(f"{request.script_root}/", 303)
        response.set_cookie(
            _cookie_name(),
            self._cookie,
            path=request.script_root or "/",
            httponly=True,
            samesite="Lax",
            # Behind a TLS proxy, only the browser knows the scheme.
            secure=(request.origin or request.host_url).startswith("https:"),
        )
        return response

    def _accepts(self, given: str) -> bool:
        fresh_ticket = same(given, self._ticket) and not self._ticket_spent.is_set()
        return fresh_ticket or same(given, self.text) or self.knows_browser()


def same(given: str | None, expected: str) -> bool:
    """Compare in a time that tells nothing about `expected`."""
    return hmac.compare_digest((given or "").encode(), expected.encode())


def _cookie_name() -> str:
    """Name the cookie so that two consoles keep one each, and a restarted one replaces its own."""
    # Tunnels to two machines differ only in the first part, and a proxy may drop the port from it.
    place = ascii((request.host, request.environ["SERVER_PORT"]))
    return f"sagas_token_{hashlib.sha256(place.encode()).hexdigest()[:12]}"
