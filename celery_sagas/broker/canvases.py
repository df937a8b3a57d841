"""Reading and adjusting chains, groups and chords, by the rules of their ``apply_async``."""

from collections import UserList
from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime, timedelta
from typing import Any

from celery import canvas

from celery_sagas.api import times
from celery_sagas.api.errors import InvalidArgument
from celery_sagas.api.ids import new_id
from celery_sagas.broker.exact import CANVASES


def storable(signature: Any) -> Any:
    """The signature, in a form that does the same once it has been through JSON."""
    if isinstance(signature, canvas.chunks | canvas.xmap | canvas.xstarmap):
        route = {"route_name": canvas.task_name_from(signature.kwargs["task"])}
        if isinstance(signature, canvas.chunks):
            return signature.group().set(**route)
        return canvas.Signature(dict(signature), app=signature.app).clone(
            **route | signature.options
        )
    if isinstance(signature, canvas.chord):
        _list_header(signature.tasks if isinstance(signature.tasks, canvas.group) else signature)
    return signature


def _list_header(holder: Any) -> None:
    """Celery treats groups in a chord's header in one way in a generator, and another in a list."""
    if not isinstance(holder.tasks, UserList):
        return
    members = list(_ungrouped(holder.tasks))
    if any(isinstance(last(canvas.signature(each)), canvas.group) for each in members):
        raise InvalidArgument(
            "A chord's header is a generator with a member that ends in a group, whose results "
            "would reach the body in another shape once it is stored. Make the header a list."
        )
    holder.tasks = members


def _ungrouped(members: Iterable[Any]) -> Iterator[Any]:
    for each in members:
        yield from _ungrouped(each.tasks) if isinstance(each, canvas.group) else (each,)


def check_restored(given: Any, restored: Any) -> None:
    apply = getattr(type(given), "apply_async", None)
    if apply not in (None, type(restored).apply_async):
        raise InvalidArgument(
            f"{type(given).__name__} has an apply_async of its own, which would be lost in "
            "storage. Register the class with Signature.register_type, and set its subtask_type."
        )
    if not any(tasks(restored)):
        raise InvalidArgument(f"The {restored.task} signature holds no task.")
    if any(part.subtask_type == "chord" and part.body is None for part in walk(restored)):
        raise InvalidArgument("A chord has no body. Give it one, as in chord(header, body).")


def parts(signature: Any) -> list[Any]:
    """The signatures directly inside a chain, group or chord, as objects that can be changed."""
    if signature.subtask_type not in CANVASES:
        return []
    kwargs, app = signature.kwargs, signature.app
    field = "header" if "header" in kwargs else "tasks"
    inner = kwargs[field]
    if isinstance(inner, dict):
        kwargs[field] = canvas.maybe_signature(inner, app=app)
        found = [kwargs[field]]
    else:
        kwargs[field] = [canvas.maybe_signature(each, app=app) for each in inner]
        found = list(kwargs[field])
    if kwargs.get("body") is not None:
        kwargs["body"] = canvas.maybe_signature(kwargs["body"], app=app)
        found.append(kwargs["body"])
    return found


def walk(signature: Any) -> Iterator[Any]:
    yield signature
    for part in parts(signature):
        yield from walk(part)


def tasks(signature: Any) -> Iterator[Any]:
    return (part for part in walk(signature) if part.subtask_type not in CANVASES)


def steps(signature: Any) -> list[Any]:
    """The parts that hold a task, since Celery passes over an empty chain or group."""
    return [part for part in parts(signature) if any(tasks(part))]


def last(signature: Any) -> Any:
    """The task or group whose result is the signature's."""
    found = steps(signature)
    if signature.subtask_type == "chord" and signature.body is not None:
        return last(signature.body)
    if signature.subtask_type != "chain" or not found:
        return signature
    is_group = found[-1].subtask_type == "group"
    return last(canvas.maybe_unroll_group(found[-1]) if is_group else found[-1])


def starters(signature: Any) -> list[Any]:
    """The parts that are published together with a canvas."""
    if signature.subtask_type == "chain":
        return steps(signature)[:1]
    found = steps(signature)
    return [part for part in found if part is not signature.kwargs.get("body")] or found


def heads(signature: Any, *, as_they_stand: bool = False) -> Iterator[Any]:
    """The tasks that ``apply_async`` publishes, or just those to which it adds no argument."""
    if signature.subtask_type not in CANVASES:
        yield signature
    elif not (as_they_stand and _adds_arguments(signature)):
        for part in starters(signature):
            yield from heads(part, as_they_stand=as_they_stand)


def _adds_arguments(signature: Any) -> bool:
    """A chord hands its own to its header or, if that is empty, no results to its body."""
    return signature.subtask_type == "chord" and bool(
        signature.args or signature.kwargs.get("kwargs") or len(steps(signature)) == 1
    )


def give(signature: Any, args: Sequence[Any]) -> None:
    """Put arguments where ``signature.delay(*args)`` would."""
    if signature.subtask_type in ("chain", "group"):
        for part in () if signature.immutable else starters(signature):
            give(part, args)
    elif not signature.immutable:
        signature.args = (*args, *signature.args)


def fix_ids(signature: Any, last_id: str | None = None) -> str:
    """Give each task the id that every publish of it will have. Returns the last one's.

    Not ``freeze``, which contacts the result backend for a group. It would also fix a chord's
    group id, under which a repeated publish would be counted towards the first.
    """
    end = last(signature)
    if end is not signature and "task_id" in signature.options:
        end.options.setdefault("task_id", signature.options["task_id"])
    end.options.setdefault("task_id", last_id or new_id())
    for step in tasks(signature):
        step.options.setdefault("task_id", new_id())
    return str(end.options["task_id"])


def add_headers(signature: Any, headers: dict[str, Any]) -> None:
    for part in walk(signature):
        # A canvas's own headers take the place of its tasks'.
        if part.subtask_type not in CANVASES or part.options.get("headers"):
            part.options["headers"] = headers | (part.options.get("headers") or {})


def own_headers(signature: Any) -> dict[str, Any]:
    """Return the headers that its parts are given, but for those on which two of them differ."""
    given = [part.options.get("headers") or {} for part in walk(signature)]
    merged = {name: value for each in given for name, value in each.items()}
    return {k: v for k, v in merged.items() if all(each.get(k, v) == v for each in given)}


def set_parent(signature: Any, request: Any, *, with_priority: bool) -> None:
    """Record what Celery notes of the running task when that task publishes another."""
    inherited = {"parent_id": request.id, "root_id": request.root_id or request.id}
    if with_priority and (priority := (request.delivery_info or {}).get("priority")) is not None:
        inherited["priority"] = priority
    for head in heads(signature):
        head.options.update(inherited | {k: v for k, v in head.options.items() if v is not None})


def take_due(signature: Any) -> times.When | None:
    """Remove a countdown or eta that holds back the whole signature, and return it."""
    due = _take_own_due(signature)
    if due is None:
        return take_due(steps(signature)[0]) if signature.subtask_type == "chain" else None
    _overrule_starters(signature)
    return due


def _overrule_starters(signature: Any) -> None:
    """The outermost countdown replaces those inside, and an expiry counts from the call."""
    if isinstance(expires := signature.options.get("expires"), int | float) and expires:
        signature.options["expires"] = times.utc_now() + timedelta(seconds=expires)
    for part in starters(signature):
        _take_own_due(part)
        _overrule_starters(part)


def _take_own_due(signature: Any) -> times.When | None:
    countdown, eta = signature.options.pop("countdown", None), signature.options.pop("eta", None)
    if countdown:
        return times.duration(countdown, "countdown")
    if isinstance(eta, str):
        try:
            eta = datetime.fromisoformat(eta.replace("Z", "+00:00"))
        except ValueError:
            raise InvalidArgument(f"eta={eta!r:.80} is not a time in ISO 8601.") from None
    return None if eta is None else times.instant(eta, "eta")
