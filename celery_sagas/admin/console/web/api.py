"""JSON routes whose OpenAPI description is made from the models that they really use."""

import inspect
import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from http import HTTPStatus
from importlib.metadata import version
from typing import Any, TypeVar, get_type_hints

from flask import Blueprint, Response, jsonify, render_template, request
from pydantic import BaseModel
from pydantic.json_schema import models_json_schema

from celery_sagas.admin.console.web.addresses import ID_PARAMETER
from celery_sagas.admin.console.web.inputs import read
from celery_sagas.admin.console.web.outputs import Problem
from celery_sagas.admin.operations import BadInput

View = TypeVar("View", bound=Callable[..., object])
_ARGUMENT = re.compile(r"<(?:\w+:)?(\w+)>")


@dataclass(frozen=True)
class Route:
    method: str
    rule: str
    view: Callable[..., object]
    returns: type[BaseModel] | None
    status: int
    errors: tuple[int, ...]
    takes: dict[str, type[BaseModel]]

    @property
    def path(self) -> str:
        return "/api" + _ARGUMENT.sub(r"{\1}", self.rule)

    @property
    def summary(self) -> str:
        return " ".join((inspect.getdoc(self.view) or "").split())

    def answer(self, **path: str) -> Response:
        result = self.view(**path, **self._arguments())
        if self.returns is None:
            return Response(status=self.status)
        body = self.returns.model_validate(result, from_attributes=True).model_dump_json()
        return Response(body, self.status, mimetype="application/json")

    def _arguments(self) -> dict[str, BaseModel]:
        if self.method == "POST":
            return {name: read(model, _json_body()) for name, model in self.takes.items()}
        known = [field for model in self.takes.values() for field in model.model_fields]
        allowed = [*known, ID_PARAMETER] if "<" in self.rule else known
        if unknown := [name for name in request.args if name not in allowed]:
            raise BadInput(f"{unknown[0]}: no such parameter. Use: {', '.join(known) or 'none'}.")
        given = request.args.items
        return {
            name: read(model, {key: text for key, text in given() if key in model.model_fields})
            for name, model in self.takes.items()
        }


class Api:
    """A view's model arguments are its query string for GET, and its body for POST."""

    def __init__(self, title: str) -> None:
        self.title = title
        self.routes: list[Route] = []
        self.blueprint = Blueprint("api", __name__, url_prefix="/api")
        self.blueprint.add_url_rule("/", "index", lambda: render_template("api.html", api=self))
        self.blueprint.add_url_rule("/openapi.json", "openapi", lambda: jsonify(self.describe()))

    def route(
        self,
        method: str,
        rule: str,
        returns: type[BaseModel] | None = None,
        *,
        status: int = 200,
        errors: tuple[int, ...] = (),
    ) -> Callable[[View], View]:
        def register(view: View) -> View:
            given = ["return", *_ARGUMENT.findall(rule)]
            takes = {name: hint for name, hint in get_type_hints(view).items() if name not in given}
            route = Route(method, rule, view, returns, status if returns else 204, errors, takes)
            self.routes.append(route)
            self.blueprint.add_url_rule(rule, view.__name__, route.answer, methods=[method])
            return view

        return register

    def describe(self) -> dict[str, Any]:
        models: list[type[BaseModel]] = [
            Problem,
            *(model for route in self.routes for model in _bodies(route)),
        ]
        references, schemas = models_json_schema(
            [(model, "validation") for model in models], ref_template="#/components/schemas/{model}"
        )
        content = {
            model: {"content": {"application/json": {"schema": reference}}}
            for (model, _), reference in references.items()
        }
        paths: dict[str, dict[str, Any]] = {}
        for route in self.routes:
            paths.setdefault(route.path, {})[route.method.lower()] = _operation(route, content)
        return {
            "openapi": "3.1.0",
            "info": {"title": self.title, "version": version("celery-sagas")},
            "servers": [{"url": request.script_root or "/"}],
            "paths": paths,
            "security": [{}, {"password": []}],
            "components": {
                "schemas": schemas["$defs"],
                "securitySchemes": {"password": {"type": "http", "scheme": "basic"}},
            },
        }


def _bodies(route: Route) -> list[type[BaseModel]]:
    taken = route.takes.values() if route.method == "POST" else ()
    return [*taken, *([route.returns] if route.returns else [])]


def _operation(route: Route, content: dict[Any, dict[str, Any]]) -> dict[str, Any]:
    answers = {route.status: route.returns, **dict.fromkeys((*route.errors, 422, 503), Problem)}
    operation: dict[str, Any] = {
        "operationId": route.view.__name__,
        "summary": route.summary,
        "parameters": [
            {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
            for name in _ARGUMENT.findall(route.rule)
        ],
        "responses": {
            str(status): {"description": HTTPStatus(status).phrase, **content.get(model, {})}
            for status, model in answers.items()
        },
    }
    for model in route.takes.values():
        if route.method == "POST":
            operation["requestBody"] = {"required": True, **content[model]}
            continue
        schema = model.model_json_schema()
        operation["parameters"] += [
            {"name": n, "in": "query", "required": n in schema.get("required", ()), "schema": s}
            for n, s in schema["properties"].items()
        ]
    return operation


def _json_body() -> object:
    try:
        return json.loads(request.get_data() or b"{}")
    except (ValueError, RecursionError) as error:
        raise BadInput(f"The body is not JSON: {error}.") from None
