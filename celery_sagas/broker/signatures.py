"""Celery signatures to and from the JSON that is stored."""

from collections.abc import Container, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from datetime import tzinfo
from typing import Any

from celery import canvas, current_app
from celery.exceptions import QueueNotFound
from kombu import serialization
from kombu.entity import PERSISTENT_DELIVERY_MODE

from celery_sagas.api.context import Signature
from celery_sagas.api.errors import InvalidArgument
from celery_sagas.broker import canvases, capture, context, exact, hooks, patches
from celery_sagas.engine.ports import PreparedTask
from celery_sagas.engine.task_context import with_context

SUCCEEDED_TASK = "celery_sagas.succeeded"
FAILED_TASK = "celery_sagas.failed"
# The keyword argument that tells SUCCEEDED_TASK which serializer brought the result, if not JSON.
SENT_AS = "sent_as"

_SIGNATURE_PARTS: dict[str, Any] = {
    "task": str,
    "args": list | tuple,
    "kwargs": dict,
    "options": dict,
}
# Celery reads these from a task's headers, so one of ours with such a name must not replace them.
_CELERY_HEADERS = {
    *("id", "task", "group", "group_index", "root_id", "parent_id", "eta", "expires", "retries"),
    *("timelimit", "shadow", "ignore_result", "stamps", "stamped_headers", "compression"),
}


def is_our_task(name: str) -> bool:
    """Return whether a task is one of this package's, such as the wake-up, and not the app's."""
    return name.startswith("celery_sagas.")


def load(app: Any, body: bytes) -> Any:
    stored = exact.loads(app, body)
    signature = app.signature(stored)
    if signature.subtask_type == "chain":
        # Celery heeds these two when it publishes a chain, but does not read them back.
        if stored.get("args"):
            canvases.give(signature, stored["args"])
        signature.immutable = stored.get("immutable", False)
    return signature


def load_all(app: Any, body: bytes) -> list[Any]:
    """The stored signature, and then any other tasks that were sent while it was captured."""
    signature = load(app, body)
    return [signature, *map(app.signature, capture.sent_with(signature))]


def publish(app: Any, body: bytes) -> None:
    """Publish as if no task were running: a wake-up is not the parent of all that it relays."""
    with ExitStack() as stack:
        while running := app.current_worker_task:
            running.push_request(called_directly=True)
            stack.callback(running.pop_request)
        for signature in load_all(app, body):
            with capture.as_captured(app, signature):
                signature.apply_async(add_to_parent=False)


def serializer_of(app: Any, signature: Any) -> str:
    """The serializer that Celery would publish this task with."""
    name, options = signature["task"], signature.get("options") or {}
    chosen = options.get("serializer") or getattr(app.tasks.get(name), "serializer", None)
    if not chosen and app.conf.task_routes:
        arguments = signature.get("args") or (), signature.get("kwargs") or {}
        chosen = (app.amqp.router.lookup_route(name, *arguments, options) or {}).get("serializer")
    return str(chosen or app.conf.task_serializer)


def result_serializer(app: Any, signature: Any) -> str:
    """A result returns by its task's serializer, if the saga's app accepts that."""
    own = serializer_of(app, signature)
    return own if not exact.is_json(own) and exact.accepts(app, own) else "json"


def callback_options(endpoint: str, serializer: str = "json") -> dict[str, Any]:
    """How a call's outcome is published, whatever the routes of the worker that ran the task."""
    return {
        # Not queue=: that worker may not know the queue, or would declare it as another type.
        "exchange": "",
        "routing_key": endpoint,
        "declare": [],
        # For a direct exchange, Celery would put its own default queue in place of the key.
        "exchange_type": "topic",
        "delivery_mode": PERSISTENT_DELIVERY_MODE,
        "serializer": serializer,
        "ignore_result": True,
        "argsrepr": "(...)",
    }


class CeleryTasks:
    def __init__(self, app: Any) -> None:
        self._app = app
        # The apps that made the latest signatures, by task. A stored signature names no app.
        self._makers: dict[str, Any] = {}
        # The latest plain signature that was captured, as it was read back, until it is prepared.
        self._just_captured: dict[bytes, Any] = {}

    def capture(self, signature: Signature, *, called: bool = False) -> bytes:
        if not (isinstance(signature, dict) and "task" in signature):
            raise InvalidArgument(
                f"A Celery signature is needed, not {type(signature).__name__}. "
                "Make one with task.s(...) or app.signature(name)."
            )
        signature = canvases.storable(signature)
        captured = self.dumps(signature)
        with _refusing(signature):
            copy = load(self._app, captured)
        canvases.check_restored(signature, copy)
        if called and isinstance(canvases.last(copy), canvas.group):
            raise InvalidArgument(
                "A group has no single outcome to bring back. Call each of its tasks, or a chord."
            )
        if any(part.subtask_type == "chord" for part in canvases.walk(copy)):
            self._check_backend()
        for step in canvases.tasks(copy):
            self._check_route(step)
        self._check_serializers(copy, frozenset())
        self._note_makers(signature)
        self._just_captured = {} if copy.subtask_type else {captured: copy}
        return captured

    def context(self, but: Container[str]) -> dict[str, str]:
        return context.here(self._app, but)

    def own_headers(self, captured: bytes) -> dict[str, Any]:
        return _without_celerys(canvases.own_headers(load(self._app, captured)))

    def as_context(self, headers: Mapping[str, Any]) -> dict[str, str]:
        return context.write(headers)

    def zone(self) -> tzinfo:
        zone: tzinfo = self._app.timezone
        return zone

    def name(self, captured: bytes) -> str:
        return _name(self._just_captured.get(captured) or load(self._app, captured))

    def is_immutable(self, captured: bytes) -> bool:
        signature = load(self._app, captured)
        return bool(signature.immutable) or all(e.immutable for e in canvases.heads(signature))

    def prepare(
        self,
        captured: bytes,
        headers: dict[str, str],
        task_id: str,
        argument: bytes | None = None,
    ) -> PreparedTask:
        signature = self._just_captured.pop(captured, None) or load(self._app, captured)
        if argument is not None:
            canvases.give(signature, [exact.loads(self._app, argument)])
        self._note_parent(signature)
        canvases.fix_ids(signature, task_id)
        self._add_context(signature, headers, checks_arguments=argument is None)
        due = canvases.take_due(signature)
        task_id = str(canvases.last(signature).options["task_id"])
        return PreparedTask(task_id, _name(signature), self.dumps(signature), due)

    def with_options(self, body: bytes, task_id: str, options: Mapping[str, Any]) -> bytes | None:
        signature = load(self._app, body)
        found = [e for e in canvases.tasks(signature) if e.options.get("task_id") == task_id]
        for task in found:
            capture.overrule(task, options)
        try:
            return self.dumps(signature) if found else body
        except InvalidArgument:
            return None

    def template(self, body: bytes) -> bytes:
        capture.forget_ids(signature := load(self._app, body))
        return self.dumps(signature)

    def run_hooks(self, signature: Any) -> None:
        """Write into the signature what the publishing hooks do to it here, unless that is done."""
        capture.capture(self._app, signature, self._find, None)

    def _add_context(
        self, signature: Any, headers: dict[str, str], *, checks_arguments: bool
    ) -> None:
        of_saga = (found := context.read(headers)) and _without_celerys(found)
        if passed := (of_saga or {}) | _without_celerys(with_context(headers, {})):
            canvases.add_headers(signature, passed)
        # A base class may supply an argument, and Celery checks them after that.
        tasks = (self._find(head.task) for head in canvases.heads(signature))
        if checks_arguments and not any(hooks.exist(*each) for each in tasks):
            self._check_arguments(signature)
        try:
            capture.capture(self._app, signature, self._find, of_saga)
        except TypeError:
            self._check_arguments(signature)
            raise

    def _note_makers(self, signature: Any) -> None:
        """Note which app made each task. ``canvases.walk`` would change the caller's signature."""
        if signature.get("subtask_type") not in exact.CANVASES:
            maker = getattr(signature, "app", current_app)
            self._makers[signature["task"]] = self._app if maker is current_app else maker
            return
        for inner in map(signature["kwargs"].get, ("tasks", "header", "body")):
            for part in [inner] if isinstance(inner, dict) else inner or ():
                self._note_makers(part)

    def _find(self, name: str) -> tuple[Any, Any]:
        app = self._makers.get(name, self._app)
        return app, app.tasks.get(name)

    def dumps(self, signature: Any) -> bytes:
        with _refusing(signature):
            return exact.dumps(self._app, signature, "json", self._choose)

    def _choose(self, value: dict[Any, Any]) -> str | None:
        """Return the serializer of a signature's arguments, or None if the dict is no signature."""
        if not all(isinstance(value.get(key), kind) for key, kind in _SIGNATURE_PARTS.items()):
            return None
        if value.get("subtask_type") not in exact.CANVASES:
            return serializer_of(self._app, value)
        # Its own arguments go to its first tasks.
        inner = value["kwargs"].get("header") or value["kwargs"].get("tasks") or ()
        first = inner if isinstance(inner, dict) else next(iter(inner), None)
        return (isinstance(first, dict) and self._choose(first)) or "json"

    def _check_serializers(self, signature: Any, carriers: frozenset[str]) -> frozenset[str]:
        """Later steps travel inside the messages of earlier ones, the ``carriers``."""
        if signature.subtask_type in exact.CANVASES:
            after = carriers
            for part in canvases.parts(signature):
                in_turn = signature.subtask_type == "chain" or part is signature.kwargs.get("body")
                after |= self._check_serializers(part, after if in_turn else carriers)
            return after
        carriers |= {serializer_of(self._app, signature)}
        if not all(map(exact.is_json, carriers)):
            for name in carriers & serialization.registry.name_to_type.keys():
                try:
                    serialization.dumps((signature.args, signature.kwargs), name)
                except exact.ERRORS as error:
                    raise InvalidArgument(
                        f"The arguments of {signature.task} cannot be sent as {name}: {error}."
                    ) from None
        return carriers

    def _check_backend(self) -> None:
        try:
            self._app.backend.ensure_chords_allowed()
        except NotImplementedError:
            raise InvalidArgument(
                "A chord needs a result backend to count its tasks. Set result_backend to one "
                "that supports chords, or call each task from a saga."
            ) from None

    def _check_arguments(self, signature: Any) -> None:
        """What ``apply_async`` would refuse at once is not left to fail in a worker."""
        for head in canvases.heads(signature, as_they_stand=True):
            task = self._app.tasks.get(head.task)
            if task is None or not task.typing:
                continue
            try:
                patches.check_arguments(task, head.args, head.kwargs)
            except TypeError as error:
                problem = f"{head.task} cannot take these arguments: {error}."
                raise InvalidArgument(problem) from None

    def _note_parent(self, signature: Any) -> None:
        parent = self._app.current_worker_task
        if parent and parent.request.id and not is_our_task(parent.name):
            inherits = self._app.conf.task_inherit_parent_priority
            canvases.set_parent(signature, parent.request, with_priority=inherits)

    def _check_route(self, step: Any) -> None:
        task = self._app.tasks.get(step.task)
        queue = {"queue": task.queue} if getattr(task, "queue", None) else {}
        try:
            self._app.amqp.router.route(
                queue | step.options, step.task, step.args, step.kwargs, task
            )
        except QueueNotFound as error:
            raise InvalidArgument(f"{step.task} has an unknown route: {error.args[0]}.") from None


@contextmanager
def _refusing(signature: Any) -> Iterator[None]:
    try:
        yield
    except exact.ERRORS as error:
        raise InvalidArgument(
            f"The signature of {signature['task']} cannot be stored as JSON: {error}. Pass ids "
            'and plain values, such as message.model_dump(mode="json").'
        ) from None


def _without_celerys(headers: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in headers.items() if name not in _CELERY_HEADERS}


def _name(signature: Any) -> str:
    return str(canvases.last(signature).task)
