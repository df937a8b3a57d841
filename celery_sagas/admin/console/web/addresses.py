"""Addresses that any id survives, and that remember the list which the visitor came from."""

import re
from typing import Any
from urllib.parse import parse_qsl, urlencode

from flask import Flask, request, url_for

from celery_sagas.admin.console.web.display import readable

# Browsers, proxies and our own routes each give a meaning to some paths: "x/../y", "/a", "bulk".
# Such an id goes in the query string, under this name, and a dash takes its place in the path.
ID_PARAMETER = "exact_id"
_PLAIN_ID = re.compile(r"(?!(?:bulk|chart|erase|find|history|journal)\Z)\w[\w.:@-]*", re.ASCII)


def carry_any_id(app: Flask) -> None:
    @app.url_defaults
    def into_address(endpoint: str, values: dict[str, Any]) -> None:
        values.update({name: readable(v) for name, v in values.items() if isinstance(v, str)})
        if "id" in values and not _PLAIN_ID.fullmatch(str(values["id"])):
            values[ID_PARAMETER], values["id"] = values["id"], "-"

    @app.url_value_preprocessor
    def out_of_address(endpoint: str | None, values: dict[str, Any] | None) -> None:
        if values and values.get("id") == "-":
            values["id"] = request.args.get(ID_PARAMETER, "-")


def link(endpoint: str | None = None, /, **changes: object) -> str:
    """A list's address with the filters that are set now, from its first page."""
    kept = {name: text for name, text in request.args.items() if name not in ("after", "done")}
    query: dict[str, Any] = {**kept, **changes}
    # url_for gives names such as _scheme a meaning, and these come from the visitor.
    return url_for(endpoint or str(request.endpoint)) + query_string(query)


def query_string(values: dict[str, Any]) -> str:
    text = urlencode({name: value for name, value in values.items() if value}, errors="replace")
    return f"?{text}" if text else ""


def here() -> str | None:
    """A list's address within the app, for the `back` of the links that leave it."""
    query = query_string({**request.args.to_dict(), "done": None})
    return request.path + query if query or request.path.endswith("/history") else None


def back_to(endpoint: str, /, **changes: object) -> str:
    """The list as the visitor left it. Only that endpoint's own lists can be named."""
    path, _, query = request.args.get("back", "").partition("?")
    address = url_for(endpoint)
    if request.script_root + path == f"{address}/history":
        address += "/history"
    return address + query_string(dict(parse_qsl(query), **changes))
