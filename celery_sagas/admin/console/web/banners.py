"""Showing the banner after a change once, and only to the browser that made the change.

A change redirects to an address with `done=`, and leaves a cookie. Without it, `done` is dropped.
"""

import hashlib
from urllib.parse import parse_qs, unquote, urlsplit

from flask import request
from werkzeug import Response

# A script that polls a page sends this, so that the reload which follows still has the banner.
_POLLING = "X-Polling"
_SECONDS = 3600


def is_due() -> bool:
    """Whether the address's `done` is that of a change which this browser has yet to be told of."""
    return _own_cookie() in request.cookies


def keep_track(response: Response) -> Response:
    path = request.script_root or "/"
    if request.method == "POST" and response.status_code == 303:
        target = urlsplit(response.location)
        for done in parse_qs(target.query).get("done", ()):
            name = _cookie(unquote(target.path), done)
            response.set_cookie(name, "1", _SECONDS, path=path, httponly=True, samesite="Lax")
    elif (
        request.method == "GET" and response.status_code == 200 and is_due() and _is_final(response)
    ):
        response.delete_cookie(_own_cookie(), path=path)
    return response


def _is_final(response: Response) -> bool:
    """A page that waits for news has not told the end yet."""
    return _POLLING not in request.headers and b' data-watch="' not in response.get_data()


def _own_cookie() -> str:
    return _cookie(request.script_root + request.path, request.args.get("done", ""))


def _cookie(path: str, done: str) -> str:
    return f"sagas_done_{hashlib.sha256(ascii((path, done)).encode()).hexdigest()[:12]}"
