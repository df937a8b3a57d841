"""Capturing a task where it is sent, so that it is published as ``delay()`` would have there.

What the hooks of ``hooks.py`` do to a task is written into its signature, which is then marked as
captured. Only the tasks that begin a canvas are captured. Celery sends each later one from the
worker that ran the one before, and runs the hooks there.
"""

from collections.abc import Callable, Container, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

from celery import canvas
from celery.utils.functional import maybe_list

from celery_sagas.api.errors import InvalidArgument
from celery_sagas.broker import canvases, context, hooks
from celery_sagas.broker.exact import CANVASES
from celery_sagas.engine.ports import NothingPublished

# The option that marks a captured task. It names the "options" and "headers" that its hooks set,
# and under "also" it holds the signatures of other tasks that they sent.
MARK = "sagas_captured"

_LINKS = ("link", "link_error")
_ROUTE = {"queue", "exchange", "routing_key"}
# A canvas gives its other options to the tasks that begin it, in place of their own.
_NOT_INHERITED = {"task_id", "group_id", "chord", "stamped_headers", *_LINKS}

# Given a task's name, its app and the task. The task is None if this process does not have it.
Finder = Callable[[str], tuple[Any, Any]]


class _Head(NamedTuple):
    """A task that begins a canvas, with all that the canvas gives it."""

    signature: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    options: dict[str, Any]


def capture(app: Any, signature: Any, find: Finder, of_saga: Mapping[str, Any] | None) -> None:
    """Run the hooks of the tasks that begin a signature, and write what they did into it.

    ``of_saga`` is the context of the saga that sends it. The signature already has those headers,
    and keeps them whatever the hooks of the saga's worker say.
    """
    stamps, dropped = [], []
    for head in list(_heads(signature, (), {}, {})):
        if MARK in head.signature.options:
            continue
        own_app, task = find(head.signature.task)
        if not hooks.exist(own_app, task):
            head.signature.options[MARK] = {}
            continue
        given = head.options.get("headers") or {}
        # Copies, which a hook may change in place.
        options = head.options | {"headers": dict(given)}
        options |= {name: list(maybe_list(options[name])) for name in _LINKS if options.get(name)}
        sent: list[hooks.RecordedTask] = []
        hooks.run(own_app, task, head.signature.task, head.args, head.kwargs, options, sent)
        if not sent:
            dropped.append(head.signature)
            continue
        for message in sent if of_saga is not None else ():
            _keep_context(app, message, given, of_saga or {})
        stamps.append(_rewrite(head, task, sent))
    _drop(signature, dropped)
    if shared := _shared(stamps):
        canvases.add_headers(signature, shared)


def _heads(
    part: Any, args: tuple[Any, ...], kwargs: dict[str, Any], inherited: dict[str, Any]
) -> Iterator[_Head]:
    if part.immutable:
        args, kwargs = (), {}
    options = part.options | inherited
    if part.subtask_type not in CANVASES:
        yield _Head(part, (*args, *part.args), part.kwargs | kwargs, options)
        return
    if part.subtask_type == "chord":
        args, kwargs = (*args, *part.args), (part.kwargs.get("kwargs") or {}) | kwargs
    inherited = {name: options[name] for name in options.keys() - _NOT_INHERITED}
    for starter in canvases.starters(part):
        # The body begins a chord whose header is empty.
        given = (([],), {}) if starter is part.kwargs.get("body") else (args, kwargs)
        yield from _heads(starter, *given, inherited)


def _keep_context(
    app: Any, message: hooks.RecordedTask, given: Mapping[str, Any], of_saga: Mapping[str, Any]
) -> None:
    """Take back what the hooks say of the worker, and leave what they say of the task."""
    added = message.custom_headers.keys() - given.keys()
    of_the_worker = added & (context.probe(app) or {}).keys() if added else set()
    for headers in message.options["headers"], message.custom_headers:
        headers.update({name: given.get(name, value) for name, value in of_saga.items()})
        for name in of_the_worker - of_saga.keys():
            del headers[name]


def _rewrite(head: _Head, task: Any, sent: list[hooks.RecordedTask]) -> dict[str, Any]:
    """Make the signature stand for what was sent. Returns the headers that the hooks set."""
    signature, given = head.signature, head.options.get("headers") or {}
    main = max(
        sent,
        key=lambda m: (m.options["task_id"] == head.options["task_id"], m.name == signature.task),
    )
    signature["task"] = main.name
    if (main.args, main.kwargs) != (head.args, head.kwargs):
        # They now include those of the canvas, which must not be added again.
        signature.immutable |= (head.args, head.kwargs) != (tuple(signature.args), signature.kwargs)
        signature.args, signature.kwargs = main.args, main.kwargs
    before = hooks.defaults_of(task) | head.options
    before |= {name: maybe_list(before.get(name)) or None for name in _LINKS}
    changed = {name: new for name, new in main.options.items() if new != before.get(name)}
    changed.pop("headers", None)
    stamped = hooks.changes(given, main.options["headers"])
    # An option or header that did not come through was meant for the hooks alone.
    own = _only(signature.options.get("headers") or {}, main.options["headers"])
    signature.options = (
        _only(signature.options, main.options) | changed | {"headers": own | stamped}
    )
    others = [_as_signature(each) for each in sent if each is not main]
    mark = {"options": sorted(changed), "headers": sorted(stamped), "also": others}
    signature.options[MARK] = {name: value for name, value in mark.items() if value}
    return _only(stamped, main.custom_headers)


def _only(values: Mapping[str, Any], names: Container[str]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if name in names}


def _as_signature(message: hooks.RecordedTask) -> Any:
    options = {name: value for name, value in message.options.items() if value is not None}
    return canvas.Signature(message.name, message.args, message.kwargs, options | {MARK: {}})


def _drop(signature: Any, dropped: list[Any]) -> None:
    """Take out the tasks that were not published. Only a plain group can go on without them."""
    if not dropped:
        return
    gone = {id(each) for each in dropped}
    if gone >= {id(each) for each in canvases.heads(signature)}:
        raise NothingPublished(dropped[0].task, canvases.last(signature).options["task_id"])
    members = canvases.parts(signature) if signature.subtask_type == "group" else []
    starts = [{id(head) for head in canvases.heads(member)} for member in members]
    if not members or any(each & gone and each - gone for each in starts):
        raise InvalidArgument(
            f"The apply_async of {dropped[0].task} published nothing, so the tasks that wait for "
            "it would never run. Send it apart from them."
        )
    signature.tasks = [each for each, ids in zip(members, starts, strict=True) if not ids & gone]


def _shared(headers: list[dict[str, Any]]) -> dict[str, Any]:
    """The headers on which all agree, which are about the sender rather than about one task."""
    first, *others = headers or [{}]
    return {k: v for k, v in first.items() if all(each.get(k) == v for each in others)}


def overrule(task: Any, options: Mapping[str, Any]) -> None:
    """Give a stored task options that come before its own, and before those of its canvas."""
    options = dict(options)
    headers = options.pop("headers", None) or {}
    if options.keys() & _ROUTE:
        task.options = _only(task.options, task.options.keys() - _ROUTE)
    task.options |= options | {"headers": (task.options.get("headers") or {}) | headers}
    if (mark := task.options.get(MARK)) is not None:
        for part, names in ("options", options), ("headers", headers):
            mark[part] = sorted({*mark.get(part, ()), *names})


def sent_with(signature: Any) -> list[Any]:
    """The other tasks that the hooks sent."""
    marks = (head.options.get(MARK) or {} for head in canvases.heads(signature))
    return [each for mark in marks for each in mark.get("also", ())]


def forget_ids(signature: Any) -> None:
    """Take out the ids of a captured signature's tasks, so that each copy can have its own."""
    for part in (*canvases.walk(signature), *sent_with(signature)):
        for name in ("task_id", "parent_id", "root_id"):
            part["options"].pop(name, None)


def as_captured(app: Any, signature: Any) -> AbstractContextManager[None]:
    """Keep the hooks from running again while a captured signature is published."""
    heads = {each.options.get("task_id"): each for each in canvases.heads(signature)}
    if not all(MARK in head.options for head in heads.values()):
        return nullcontext()
    shared = _shared([head.options.get("headers") or {} for head in heads.values()])

    def adjust(options: dict[str, Any]) -> None:
        if options.pop(MARK, None) is None:
            # It is Celery's own, such as the chord_unlock that will send a chord's body.
            options["headers"] = (options.get("headers") or {}) | shared
        elif head := heads.get(options.get("task_id")):
            # The hooks came after the options of the canvas.
            mark = head.options[MARK]
            options.update(_only(head.options, mark.get("options", ())))
            if stamped := _only(head.options.get("headers") or {}, mark.get("headers", ())):
                options["headers"] = (options.get("headers") or {}) | stamped

    names = {head.task for head in heads.values()}
    return hooks.skipped(app, [app.tasks[name] for name in names if name in app.tasks], adjust)
