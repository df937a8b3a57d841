"""Every patch of Celery, Kombu, py-amqp and redis-py, and every use of their private names.

Each patch leaves the decisions to its caller and, but for the demo's, changes one object alone.
``tests/broker/test_patches.py`` fails when the code that one relies on changes.
"""

import struct
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import partial, update_wrapper
from importlib import import_module
from typing import Any, Protocol

import amqp
import kombu
import kombu.serialization
from billiard.einfo import ExceptionInfo  # type: ignore[import-untyped]
from celery import _state, states
from celery.app import trace
from celery.exceptions import Ignore

Fields = Mapping[str, Any]

_METHOD_FRAME, _HEADER_FRAME, _BODY_FRAME = 1, 2, 3
_DELIVER = struct.pack(">HH", *amqp.spec.Basic.Deliver)
# Before a message's properties come its class, an unused weight and the size of its body.
_CONTENT_HEADER = struct.Struct(">4xQ")
_CHUNK = 256 * 1024

_lent: ContextVar[tuple[Any, Any] | None] = ContextVar("lent_producer", default=None)


def current_app() -> Any:
    """Celery's current app, or None where ``celery.current_app`` would make a placeholder."""
    return _state._tls.current_app or _state.default_app


def all_apps() -> list[Any]:
    return list(_state._get_active_apps())


def has_queue_selection(app: Any) -> bool:
    return bool(app.amqp.queues._consume_from)


def consumer_tag(consumer: Any, queue: str) -> str | None:
    """What the deliveries from this queue to a worker's task consumer are marked with."""
    tag: str | None = consumer.task_consumer._active_tags.get(queue)
    return tag


def encoder_of(serializer: str) -> object:
    codec = kombu.serialization.registry._encoders.get(serializer)
    return codec and codec.encoder


def check_arguments(task: Any, args: Any, kwargs: Fields) -> None:
    """Raise the ``TypeError`` that ``task.apply_async`` would."""
    task.__header__(*args, **kwargs)


class TaskHooks(Protocol):
    """Each is given the task, what Celery would have called, and the arguments for that."""

    def trace(
        self, task: Any, tracer: Any, task_id: str, args: Any, kwargs: Any, request: Any
    ) -> Any: ...

    def call(self, task: Any, code: Any, args: Any, kwargs: Any) -> Any:
        """All that the tracer runs as the task: its own ``__call__``, or else its ``run``."""

    def body(self, task: Any, body: Any, args: Any, kwargs: Any) -> Any:
        """The function itself, inside ``autoretry_for``."""

    def replace(self, task: Any, replace: Any, signature: Any) -> Any: ...


def intercept_task(task: Any, hooks: TaskHooks, *, replaces_hooks: bool = True) -> None:
    """Put the hooks around a task. It has only one set of them at a time.

    No signal can stop a task, give it another result, or see an error before the backend does.
    Celery builds tracers anew at each connection, so a property wraps whichever is current.
    """
    own, cls = vars(task), type(task)
    is_new = "_sagas_hooks" not in own
    if is_new or replaces_hooks:
        own["_sagas_hooks"] = hooks
    if not is_new:
        return

    def around(hook: str, code: Any) -> Any:
        return update_wrapper(
            lambda *args, **kwargs: getattr(own["_sagas_hooks"], hook)(task, code, args, kwargs),
            code,
        )

    def tracer(_: Any) -> Any:
        built = own.get("__trace__")
        return built and partial(own["_sagas_hooks"].trace, task, built)

    replace, inner = task.replace, "_orig_run" if has_autoretry(task) else "run"
    task.replace = lambda sig: own["_sagas_hooks"].replace(task, replace, sig)
    setattr(task, inner, around("body", getattr(task, inner)))
    members = {name: getattr(cls, name) for name in ("__module__", "__qualname__", "__doc__")}
    members["__trace__"] = property(tracer, lambda _, built: own.update(__trace__=built))
    if has_own_call(task):
        # A plain method, since Sentry replaces the class's ``__call__`` with a wrapper of it.
        call = around("call", task.__call__)
        members["__call__"] = update_wrapper(lambda _, /, *args, **kw: call(*args, **kw), call)
    else:
        task.run = around("call", task.run)
    metaclass: Any = type(cls)
    task.__class__ = metaclass(cls.__name__, (cls,), members)


def bare_tracer(task: Any) -> Any:
    """Return the tracer inside the hooks, or None if this process cannot trace the task."""
    return vars(task).get("__trace__") if "_sagas_hooks" in vars(task) else None


def has_autoretry(task: Any) -> bool:
    """Return whether the task's ``run`` is the wrapper that Celery makes for ``autoretry_for``."""
    return hasattr(task, "_orig_run")


def has_own_call(task: Any) -> bool:
    """Return whether the tracer calls the task itself, and not its ``run``."""
    return bool(trace.task_has_custom(task, "__call__"))


def state_of(traced: Any) -> tuple[str, Any]:
    """Return the state in which a tracer left its task, and the result or the exception."""
    return (
        (traced.info.state, traced.info.retval) if traced.info else (states.SUCCESS, traced.retval)
    )


def ignored(reason: str) -> Any:
    """Return what a tracer would for a task that raised ``Ignore``."""
    try:
        raise Ignore(reason)
    except Ignore as error:
        info = trace.TraceInfo(states.IGNORED, error)
        return trace.trace_ok_t(ExceptionInfo(internal=True), info, None, None)


@contextmanager
def as_current_task(task: Any, request: Any) -> Iterator[None]:
    """Give another thread the ``current_task`` and ``task.request`` of the one that traces it."""
    _state._task_stack.push(task)
    task.request_stack.push(request)
    try:
        yield
    finally:
        task.request_stack.pop()
        _state._task_stack.pop()


def rebuild_tracers(app: Any, hostname: str) -> None:
    """A pool process binds each task's ``run`` before any of our code gets to run in it."""
    for name, task in app.tasks.items():
        task.__trace__ = trace.build_tracer(name, task, app.loader, hostname, app=app)


def poll_sqlalchemy_every(seconds: float) -> None:
    """Set this for every connection of the process, since the transport crashes on the option."""
    import_module("kombu.transport.sqlalchemy").Transport.polling_interval = seconds


@contextmanager
def lend_producer(app: Any, producer: Any) -> Iterator[None]:
    """Make the app publish with our producer, in this thread alone.

    Chains and chords ignore ``producer=``, and would take an unconfirmed one from the app's pool.
    """
    acquire = app.producer_or_acquire
    if not hasattr(acquire, "lends"):

        def lent_or_acquired(producer: Any = None, *arguments: Any, **options: Any) -> Any:
            owner, lent = _lent.get() or (None, None)
            return acquire(producer or (lent if owner is app else None), *arguments, **options)

        vars(lent_or_acquired)["lends"] = True
        app.producer_or_acquire = lent_or_acquired
    token = _lent.set((app, producer))
    try:
        yield
    finally:
        _lent.reset(token)


def survive_second_close(consumer: Any) -> None:
    """Keep a worker alive when Redis goes away while it holds a wake-up or an unstarted call.

    Celery 5.7 closes a lost connection twice. If the first try fails half-way, Kombu gives
    unacknowledged messages back through a transport that it has already taken apart, and the
    AttributeError ends the worker. Redis restores those messages after its visibility timeout.
    """
    on_lost = consumer.on_connection_error_after_connected

    def on_lost_tolerantly(error: Exception) -> None:
        close = consumer.connection.close

        def close_tolerantly() -> None:
            with suppress(AttributeError):
                close()

        consumer.connection.close = close_tolerantly
        on_lost(error)

    consumer.on_connection_error_after_connected = on_lost_tolerantly


def after_each_connect(consumer: Any, callback: Callable[[Any], None]) -> None:
    """No bootstep can be placed between a worker's connecting and its declaring of queues."""
    connect = consumer.connect

    def connect_and_tell() -> Any:
        connection = connect()
        callback(connection)
        return connection

    consumer.connect = connect_and_tell


def withhold_queue(consumer: Any, name: str, refused: Callable[[], None]) -> None:
    """Stop the remote command ``add_consumer`` from giving this queue to the task consumer."""
    add_task_queue = consumer.add_task_queue

    def add_unless_withheld(queue: str, *arguments: Any, **options: Any) -> None:
        if queue == name:
            refused()
        else:
            add_task_queue(queue, *arguments, **options)

    consumer.add_task_queue = add_unless_withheld


class TaskScreen(Protocol):
    """Stands before a worker's task consumer. ``proceed`` does what Celery would have done."""

    def connected(self, channel: Any) -> None: ...

    def received(self, message: Any, proceed: Callable[[], None]) -> None: ...

    def undecodable(self, message: Any, proceed: Callable[[], None], error: Exception) -> None: ...

    def not_a_task(self, message: Any, proceed: Callable[[], None]) -> None: ...

    def invalid_task(self, message: Any, proceed: Callable[[], None], error: Exception) -> None: ...

    def unknown_task(self, message: Any, proceed: Callable[[], None], error: Exception) -> None: ...


def _divert(consumer: Any, name: str, position: int, hook: Callable[..., None]) -> None:
    original = getattr(consumer, name)

    def diverted(*arguments: Any) -> None:
        hook(arguments[position], lambda: original(*arguments), *arguments[position + 1 :])

    setattr(consumer, name, diverted)


def watch_unreadable_tasks(consumer: Any, seen: Callable[[Any, Exception], None]) -> None:
    """Celery sends no signal as it drops a task that it cannot decode."""

    def hook(message: Any, proceed: Callable[[], None], error: Exception) -> None:
        proceed()
        seen(message, error)

    _divert(consumer, "on_decode_error", 0, hook)
    _divert(consumer, "on_invalid_task", 1, hook)


def screen_tasks(consumer: Any, screen: TaskScreen) -> None:
    """Celery has no hook before it drops a message that it cannot run, or dies of one."""
    _divert(consumer, "on_decode_error", 0, screen.undecodable)
    _divert(consumer, "on_unknown_message", 1, screen.not_a_task)
    _divert(consumer, "on_invalid_task", 1, screen.invalid_task)
    _divert(consumer, "on_unknown_task", 1, screen.unknown_task)
    create_task_handler = consumer.create_task_handler

    def create_screened_handler(*arguments: Any, **options: Any) -> Callable[[Any], None]:
        # Celery calls this for each new connection, before its first message.
        receive = create_task_handler(*arguments, **options)
        screen.connected(consumer.task_consumer.channel)
        return lambda message: screen.received(message, lambda: receive(message))

    consumer.create_task_handler = create_screened_handler


def skip_deduplication(message: Any) -> None:
    """Keep ``worker_deduplicate_successful_tasks`` from looking this task up in the result backend.

    Celery would drop the message if the backend is down, or knows another task with its id.
    """
    message.delivery_info["redelivered"] = False


def replace_decompression(
    channel: Any,
    applies: Callable[[Fields, Fields], bool],
    decompress: Callable[[bytes, object], bytes],
) -> None:
    """Use ``decompress(body, method)`` for Kombu's own, where ``applies(headers, delivery)``."""

    class Decompressed(kombu.Message):  # type: ignore[misc]
        def __init__(self, body: Any = None, headers: Any = None, **fields: Any) -> None:
            method = headers and headers.get("compression")
            if not (method and applies(headers, fields.get("delivery_info") or {})):
                super().__init__(body=body, headers=headers, **fields)
                return
            others = {name: value for name, value in headers.items() if name != "compression"}
            super().__init__(body=body, headers=others, **fields)
            try:
                self.body: Any = decompress(self.body, method)
            except Exception:
                self.headers = headers
                self.errors.append(sys.exc_info())

    # Between the transport's class and Kombu's, whose constructor would decompress.
    channel.Message = type("Message", (type(channel).Message, Decompressed), {})


class Body(Protocol):
    """Takes a message's body as it arrives, and gives what is to be delivered in its place."""

    def add(self, chunk: bytes) -> None: ...

    def __bytes__(self) -> bytes: ...


def decode_amqp_properties(encoded: bytes) -> dict[str, Any]:
    properties: dict[str, Any] = amqp.serialization.decode_properties_basic(encoded, 0)[0]
    return properties


def screen_amqp_deliveries(
    channel: Any, screen: Callable[[Fields, bytes, int], tuple[Fields, Body] | None]
) -> None:
    """Ask ``screen(delivery, encoded properties, size)`` before py-amqp parses or gathers each.

    It answers None to let the message by, or with the properties and body to deliver instead.
    An error in py-amqp's own parsing ends the connection, and the broker sends the message again.
    """
    connection = channel.connection
    on_frame = connection.on_inbound_frame
    deliver: bytes | None = None
    substitute: tuple[Fields, Body] | None = None
    missing = 0

    def on_screened_frame(frame: tuple[int, int, bytes]) -> Any:
        nonlocal deliver, substitute, missing
        kind, channel_id, payload = frame
        if channel_id != channel.channel_id:
            return on_frame(frame)
        if kind == _METHOD_FRAME and payload.startswith(_DELIVER):
            deliver = payload
            return False
        if kind == _HEADER_FRAME and deliver is not None:
            [missing] = _CONTENT_HEADER.unpack_from(payload)
            deliver, delivery = _read_deliver(deliver)
            substitute = screen(delivery, payload[_CONTENT_HEADER.size :], missing)
            if substitute is None:
                on_frame((_METHOD_FRAME, channel_id, deliver))
                deliver = None
        elif kind == _BODY_FRAME and substitute is not None:
            substitute[1].add(payload)
            missing -= len(payload)
        if substitute is None:
            return on_frame(frame)
        # Heartbeats take a connection whose count stands still for dead.
        connection.bytes_recv += 1
        if missing > 0:
            return False
        method, message = deliver, amqp.Message(bytes(substitute[1]), **substitute[0])
        deliver = substitute = None
        connection.on_inbound_method(channel_id, amqp.spec.Basic.Deliver, method, message)
        return True

    connection.on_inbound_frame = on_screened_frame


def _read_deliver(method: bytes) -> tuple[bytes, Fields]:
    """Also returns the method with a routing key that py-amqp can decode: a sender chooses it."""
    tag_end = len(_DELIVER) + 1 + method[len(_DELIVER)]
    # The delivery's number takes eight bytes, and its redelivered flag one.
    exchange_at = tag_end + 9
    key_at = exchange_at + 1 + method[exchange_at] + 1
    key = method[key_at:]
    try:
        routing_key = key.decode()
    except UnicodeDecodeError:
        routing_key = "".join(chr(byte) if byte < 128 else "?" for byte in key)
    tag = method[len(_DELIVER) + 1 : tag_end].decode()
    return method[:key_at] + routing_key.encode(), {"consumer_tag": tag, "routing_key": routing_key}


def keep_off_event_loop(channel: Any) -> None:
    """An SQS channel that is made in a worker would poll, and deliver, on the worker's loop."""
    channel.hub = None


def screen_sqs_messages(channel: Any, queue: str, screen: Callable[[str], str]) -> None:
    """Give Kombu ``screen(text)`` in place of the text of each message from this queue.

    An error in Kombu's own parsing ends the worker, and SQS gives the message to the next one.
    """
    convert = channel._message_to_python

    def screen_and_convert(message: Any, name: str, url: str) -> Any:
        if name == queue:
            message = {**message, "Body": screen(message["Body"])}
        return convert(message, name, url)

    channel._message_to_python = screen_and_convert


def screen_redis_items(
    channel: Any, queue: str, screen: Callable[[Iterator[bytes], int], bytes]
) -> None:
    """Give Kombu ``screen(chunks, size)`` in place of each item popped from this queue's lists.

    An item has left Redis by then, so an error in reading or parsing it would lose it.
    """
    parse = channel.client.parse_response

    def is_ours(key: bytes, prefix: str = "") -> bool:
        return bool(key.decode("utf-8", "replace").rsplit(channel.sep, 1)[0] == prefix + queue)

    def parse_and_screen(connection: Any, command: str, **options: Any) -> Any:
        if command != "BRPOP":
            return parse(connection, command, **options)
        # hiredis has no such buffer: it hands an item over only when it has all of it.
        buffer = getattr(connection._parser, "_buffer", None)
        if not hasattr(buffer, "_sock"):
            answer = parse(connection, command, **options)
            if not answer or not is_ours(answer[0]):
                return answer
            key, item = answer
            chunks = (item[at : at + _CHUNK] for at in range(0, len(item), _CHUNK))
            return key, screen(chunks, len(item))
        with _streaming(buffer, lambda key: is_ours(key, channel.global_keyprefix or ""), screen):
            return parse(connection, command, **options)

    channel.client.parse_response = parse_and_screen


@contextmanager
def _streaming(
    buffer: Any, is_ours: Callable[[bytes], bool], screen: Callable[[Iterator[bytes], int], bytes]
) -> Iterator[None]:
    """redis-py reads the two strings of the answer in turn: the list's key, and then the item."""
    read, key = buffer.read, None

    def chunks(size: int) -> Iterator[bytes]:
        while size:
            most = min(size, _CHUNK)
            chunk = buffer._buffer.read(most) or buffer._sock.recv(most)
            if not chunk:
                raise ConnectionError("Redis closed the connection in the middle of a message.")
            size -= len(chunk)
            yield chunk

    def read_or_stream(size: int, **options: Any) -> Any:
        nonlocal key
        if key is None or not is_ours(key):
            string = read(size, **options)
            key = string if size < _CHUNK else None
            return string
        key, item = None, screen(chunks(size), size)
        read(0, **options)  # The line end that follows each string.
        return item

    buffer.read = read_or_stream
    try:
        yield
    finally:
        del buffer.read
