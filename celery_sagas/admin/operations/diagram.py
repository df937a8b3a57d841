"""The registered sagas as a Mermaid flowchart.

What a saga receives is declared. What it sends is read from its source, so only calls that name
their message or task on the spot are drawn.
"""

import ast
import inspect
import textwrap
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from celery import signature

from celery_sagas.api.definition import SagaDefinition
from celery_sagas.api.message import Message
from celery_sagas.api.registry import Registry
from celery_sagas.api.saga import Saga
from celery_sagas.api.stored import stored_name
from celery_sagas.api.workflow import Workflow, WorkflowState

_SHAPES = {"saga": '[["{}"]]', "message": '(["{}"])', "handler": '["{}"]', "task": '[/"{}"/]'}
_ARROWS = {
    "send": "-- sends -->",
    "publish": "-- publishes -->",
    "reply": "-- replies -->",
    "reply_to_originator": "-- replies -->",
    "request_timeout": "-. requests .->",
    "abort": "-- after undoing -->",
    "enqueue": "-- enqueues -->",
    "call": "-- calls -->",
}

_Node = tuple[str, str]
_Edge = tuple[_Node, str, _Node]


def mermaid(registry: Registry, only: Sequence[str] | None = None) -> str:
    edges = [e for s in registry.sagas if only is None or s.name in only for e in _saga_edges(s)]
    if only is None:
        for function, types in registry.handlers.items():
            handler = ("handler", getattr(function, "__name__", "handler"))
            edges += [(_message(cls), "-->", handler) for cls in types]
            edges += _output_edges(handler, function)
    nodes = dict.fromkeys(node for start, _, end in edges for node in (start, end))
    ids = {node: f"n{number}" for number, node in enumerate(nodes, 1)}
    lines = [ids[kind, name] + _SHAPES[kind].format(_quoted(name)) for kind, name in nodes]
    lines += [f"{ids[start]} {arrow} {ids[end]}" for start, arrow, end in dict.fromkeys(edges)]
    return "\n    ".join(["flowchart LR", *lines])


def _saga_edges(definition: SagaDefinition) -> Iterator[_Edge]:
    saga = ("saga", definition.name)
    if issubclass(definition.cls, WorkflowState):
        yield from _workflow_edges(saga, definition.cls.__workflow__)
        return
    for cls, handler in (*definition.handlers.items(), *definition.timeout_handlers.items()):
        role = {"starts": "starts", "handles": "continues"}.get(handler.mark.role, "fires")
        completes = any(name == "complete" for name, _ in _calls(handler.function))
        label = f"{role}, may complete" if completes else role
        arrow = {"starts": '== "{}" ==>', "continues": '-- "{}" -->', "fires": '-. "{}" .->'}[role]
        yield _message(cls), arrow.format(label), saga
    own = (base for base in definition.cls.__mro__ if base not in Saga.__mro__)
    for member in (member for base in own for member in vars(base).values()):
        yield from _output_edges(saga, getattr(member, "__func__", member))


def _workflow_edges(saga: _Node, workflow: Workflow[..., Any]) -> Iterator[_Edge]:
    yield from ((_message(cls), '== "starts" ==>', saga) for cls in workflow.starts)
    yield from ((_message(cls), '-- "continues" -->', saga) for cls in workflow.receives)
    functions: list[Any] = [workflow.function]
    for function in functions:
        yield from _output_edges(saga, function)
        # Its helper coroutines, and the functions that it runs as steps.
        for call in _all_calls(function):
            is_step = (
                isinstance(call.func, ast.Attribute) and call.func.attr == "step" and call.args
            )
            used = _named(call.args[0] if is_step else call.func, function)
            used = used.function if isinstance(used, Workflow) else used
            if (is_step or inspect.iscoroutinefunction(used)) and used not in functions:
                functions.append(used)


def _output_edges(source: _Node, function: Any) -> Iterator[_Edge]:
    for name, call in _calls(function):
        arguments = [*call.args, *(keyword.value for keyword in call.keywords)]
        if name not in _ARROWS or not arguments or not isinstance(made := arguments[0], ast.Call):
            continue
        if isinstance(made.func, ast.Attribute) and made.func.attr in ("s", "si", "signature"):
            yield source, _ARROWS[name], ("task", ast.unparse(made.func.value))
        elif _named(made.func, function) is signature and made.args:
            if isinstance(task := made.args[0], ast.Constant):
                yield source, _ARROWS[name], ("task", str(task.value))
        elif isinstance(cls := _named(made.func, function), type) and issubclass(cls, Message):
            yield source, _ARROWS[name], _message(cls)


def _calls(function: Callable[..., object]) -> list[tuple[str, ast.Call]]:
    """The method calls in a function's source, by method name."""
    calls = _all_calls(function)
    return [(call.func.attr, call) for call in calls if isinstance(call.func, ast.Attribute)]


def _all_calls(function: Callable[..., object]) -> list[ast.Call]:
    if not inspect.isfunction(function):
        return []
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(function)))
    except (OSError, SyntaxError):
        return []
    return [node for node in ast.walk(tree) if isinstance(node, ast.Call)]


def _named(expression: ast.expr, function: Any) -> object:
    """What a dotted name means inside the function."""
    if isinstance(expression, ast.Attribute):
        return inspect.getattr_static(_named(expression.value, function), expression.attr, None)
    if isinstance(expression, ast.Name):
        return inspect.unwrap(function).__globals__.get(expression.id)
    return None


def _message(cls: type[Message]) -> _Node:
    return "message", stored_name(cls)


def _quoted(name: str) -> str:
    return "".join(char if char.isalnum() or char in "_. " else f"#{ord(char)};" for char in name)
