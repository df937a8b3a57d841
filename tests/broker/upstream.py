"""The code that celery_sagas/broker/patches.py relies on, and its fingerprints.

When a release changes some of it, read the change against the patch and run tests/broker,
tests/faults/test_broker_*.py and tests/tasks. Then record it: python -m tests.broker.upstream
"""

import ast
import hashlib
import json
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

RECORD = Path(__file__).with_suffix(".json")
CONSUMER = "celery.worker.consumer.consumer:Consumer"
SQS = "kombu.transport.SQS:Channel"

RELIED_ON = {
    "current_app": ["celery._state:_TLS", "celery._state:_get_current_app"],
    "all_apps": ["celery._state:_get_active_apps"],
    "has_queue_selection": ["celery.app.amqp:Queues.select"],
    "consumer_tag": ["kombu.messaging:Consumer._add_tag"],
    "encoder_of": ["kombu.serialization:SerializerRegistry.register"],
    "check_arguments": ["celery.app.base:Celery._task_from_fun"],
    "intercept_task": [
        "celery.app.trace:build_tracer",
        "celery.app.trace:fast_trace_task",
        "celery.app.trace:trace_task",
        "celery.app.autoretry:add_autoretry_behaviour",
        "celery.app.task:Task.replace",
    ],
    "has_autoretry": ["celery.app.autoretry:add_autoretry_behaviour"],
    "has_own_call": ["celery.app.trace:task_has_custom"],
    "state_of": ["celery.app.trace:build_tracer"],
    "ignored": ["celery.app.trace:build_tracer", "celery.worker.request:Request.on_failure"],
    "as_current_task": ["celery._state:get_current_task", "celery.app.task:Task._get_request"],
    "bare_tracer": ["celery.app.trace:trace_task"],
    "rebuild_tracers": ["celery.concurrency.prefork:process_initializer"],
    "poll_sqlalchemy_every": [
        "kombu.transport.virtual.base:Transport.__init__",
        "kombu.transport.virtual.base:Transport.drain_events",
    ],
    "lend_producer": ["celery.app.base:Celery.producer_or_acquire"],
    "survive_second_close": [
        f"{CONSUMER}.start",
        f"{CONSUMER}.on_connection_error_after_connected",
    ],
    "after_each_connect": [
        f"{CONSUMER}.connect",
        "celery.worker.consumer.connection:Connection.start",
    ],
    "withhold_queue": [f"{CONSUMER}.add_task_queue", "celery.worker.control:add_consumer"],
    "watch_unreadable_tasks": [
        f"{CONSUMER}.create_task_handler",
        f"{CONSUMER}.on_decode_error",
        f"{CONSUMER}.on_invalid_task",
    ],
    "screen_tasks": [
        f"{CONSUMER}.create_task_handler",
        f"{CONSUMER}.on_decode_error",
        f"{CONSUMER}.on_unknown_message",
        f"{CONSUMER}.on_invalid_task",
        f"{CONSUMER}.on_unknown_task",
        "celery.worker.consumer.tasks:Tasks.start",
        "celery.worker.loops:asynloop",
        "celery.worker.loops:synloop",
    ],
    "skip_deduplication": ["celery.worker.request:Request.__init__"],
    "replace_decompression": [
        "kombu.message:Message.__init__",
        "kombu.messaging:Consumer._receive_callback",
        "kombu.transport.pyamqp:Message",
        "kombu.transport.virtual.base:Message.__init__",
    ],
    "decode_amqp_properties": ["amqp.serialization:decode_properties_basic"],
    "screen_amqp_deliveries": [
        "amqp.method_framing:frame_handler",
        "amqp.connection:Connection.blocking_read",
        "amqp.connection:Connection.on_inbound_method",
        "amqp.channel:Channel._on_basic_deliver",
    ],
    "keep_off_event_loop": [f"{SQS}.basic_consume"],
    "screen_sqs_messages": [
        f"{SQS}._message_to_python",
        f"{SQS}._messages_to_python",
        f"{SQS}._on_messages_ready",
    ],
    "screen_redis_items": [
        "kombu.transport.redis:Channel._brpop_read",
        "kombu.transport.redis:GlobalKeyPrefixMixin.parse_response",
        "kombu.transport.redis:QoS.append",
        "redis._parsers.socket:SocketBuffer.read",
        "redis._parsers.resp2:_RESP2Parser._read_response",
        "redis._parsers.resp3:_RESP3Parser._read_response",
    ],
}
NAMES = sorted({name for names in RELIED_ON.values() for name in names})


def package_of(name):
    return name.partition(".")[0]


def fingerprint(name):
    """Of the installed source, less its comment lines, blank lines and docstrings."""
    module, _, path = name.partition(":")
    source = Path(find_spec(module).origin).read_text(encoding="utf-8")
    node = ast.parse(source)
    for part in path.split("."):
        [node] = [each for each in node.body if getattr(each, "name", None) == part]
    numbers = set(range(node.lineno, node.end_lineno + 1))
    for each in ast.walk(node):
        if isinstance(each, ast.Expr) and isinstance(each.value, ast.Constant):
            numbers -= set(range(each.lineno, each.end_lineno + 1))
    lines = [line for number, line in enumerate(source.split("\n"), 1) if number in numbers]
    code = "\n".join(line for line in lines if line.strip()[:1] not in ("", "#"))
    return hashlib.sha256(code.encode()).hexdigest()[:12]


def recorded():
    """For each name, the fingerprint that it has in each release that was checked."""
    return json.loads(RECORD.read_text())


if __name__ == "__main__":
    old = recorded()
    new = {
        name: old.get(name, {}) | {version(package_of(name)): fingerprint(name)} for name in NAMES
    }
    rows = [f'  "{name}": {json.dumps(found, sort_keys=True)}' for name, found in new.items()]
    RECORD.write_text("{\n" + ",\n".join(rows) + "\n}\n")
