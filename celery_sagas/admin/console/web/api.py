"""JSON routes whose OpenAPI description is made from the models that they really use."""

import inspect
import re
from collections.abc import Callable
from dataclasses import dataclass
from importlib.metadata import version
from types import GenericAlias
from typing import Any, TypeVar, get_type_hints

from flask import Blueprint, Flask, Response, jsonify, render_template, request
from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, create_model
from pydantic.json_schema import GenerateJsonSchema
from pydantic_core import to_json, to_jsonable_python

from celery_sagas.admin.console.web.addresses import ID_PARAMETER
from celery_sagas.admin.console.web.inputs import read, refuse_unknown
from celery_sagas.admin.console.web.outputs import Problem, readable_throughout
from celery_sagas.api.errors import InvalidArgument
from celery_sagas.operations.payloads import parse_json
from celery_sagas.operations.plain import plain

View = TypeVar("View", bound=Callable[..., object])
_ARGUMENT = re.compile(r"<(?:\w+:)?(\w+)>")


class AnyId(BaseModel):
    exact_id: str | None = Field(None, description="An id that no path can hold. Put - there.")


@dataclass(frozen=True)
class Route:
    method: str
    rule: str
    view: Callable[..., object]
    returns: type | None
    status: int
    errors: tuple[int, ...]
    takes: dict[str, type[BaseModel]]

    @property
    def path(self) -> str:
        return "/api" + _ARGUMENT.sub(r"{\1}", self.rule)

    @property
    def summary(self) -> str:
        return " ".join((inspect.getdoc(self.view) or "").split())

    def documented(self, tree: Any) -> Any:
        """A view that does nothing, marked with this route's models."""
        import spectree

        query, body = [*self.takes.values()], None
        if self.method == "POST":
            query, body = [], self.takes.get("body")
        query += [AnyId] if "<path:" in self.rule else []
        answers = {self.status: None, **dict.fromkeys((*self.errors, 503), Problem)}

        def view() -> None: ...

        view.__doc__, name = self.summary, self.view.__name__
        return tree.validate(
            query=create_model(f"{name}_query", __base__=tuple(query)) if query else None,
            json=body,
            resp=spectree.Response(**{f"HTTP_{code}": model for code, model in answers.items()}),
            operation_id=name,
        )(view)

    def answer(self, **path: str) -> Response:
        result = self.view(**path, **self._arguments())
        if self.returns is None:
            return Response(status=self.status)
        body = to_json(readable_throughout(plain(result, to_jsonable_python)), inf_nan_mode="null")
        return Response(body, self.status, mimetype="application/json")

    def _arguments(self) -> dict[str, BaseModel]:
        is_post = self.method == "POST"
        known = [] if is_post else [e for model in self.takes.values() for e in model.model_fields]
        refuse_unknown(known, besides=[ID_PARAMETER] if "<" in self.rule else [], even_blank=True)
        if is_post:
            return {name: read(model, _json_body()) for name, model in self.takes.items()}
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
        returns: type | None = None,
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
        # Imported here, so that a site which has only Flask can still mount the pages.
        from spectree import SpecTree

        tree = SpecTree(
            "flask",
            app=(app := Flask(__name__)),
            mode="strict",
            title=self.title,
            version=version("celery-sagas"),
            servers=[{"url": request.script_root or "/"}],
            security_schemes=[{"name": "password", "data": {"type": "http", "scheme": "basic"}}],
            security=[{}, {"password": []}],
            validation_error_model=Problem,
            naming_strategy=lambda model: re.sub(r"\W", "_", model.__name__),
            nested_naming_strategy=lambda parent, child: child,
        )
        for route in self.routes:
            view, methods = route.documented(tree), [route.method]
            app.add_url_rule(f"/api{route.rule}", route.view.__name__, view, methods=methods)
        with app.app_context():
            document: dict[str, Any] = tree.spec
        # No body counts as an empty object.
        for route in self.routes:
            if body := document["paths"][route.path][route.method.lower()].get("requestBody"):
                body["required"] = "required" in route.takes["body"].model_json_schema()
        self._describe_results(document)
        return document

    def _describe_results(self, document: dict[str, Any]) -> None:
        routes = [route for route in self.routes if route.returns]
        # One tuple of them all, since a dataclass takes its configuration from what holds it.
        results: Any = GenericAlias(tuple, tuple(route.returns for route in routes))
        schema = TypeAdapter[Any](
            results, config=ConfigDict(use_attribute_docstrings=True)
        ).json_schema(
            ref_template="#/components/schemas/{model}",
            schema_generator=_ResultSchema,
            mode="serialization",
        )
        document["components"]["schemas"] |= schema["$defs"]
        for route, result in zip(routes, schema["prefixItems"], strict=True):
            responses = document["paths"][route.path][route.method.lower()]["responses"]
            responses[str(route.status)]["content"] = {"application/json": {"schema": result}}


class _ResultSchema(GenerateJsonSchema):
    """Describes what `plain` writes: every field, and bytes as text."""

    def field_is_required(self, field: Any, total: bool) -> bool:
        return True

    def bytes_schema(self, schema: Any) -> dict[str, Any]:
        return {"type": "string"}


def _json_body() -> object:
    try:
        return parse_json(request.get_data() or b"{}")
    except ValueError as error:
        raise InvalidArgument(f"Cannot read the body: {error}.") from None
