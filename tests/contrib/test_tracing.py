import json
import logging
import textwrap

import pytest
from celery import Celery
from kombu import Connection

from celery_sagas import Client, Context, Message, Saga, Sagas, starts
from tests.contrib.processes import python
from tests.support.brokers import isolated_settings

SEND = """
    from celery_sagas.plugin import sagas
    from project import app
    from tests.contrib.traced_app import Broken, Ordered, start_tracing

    sagas.migrate()
    sagas.send(Ordered(tenant="B", number=42, secret="hush", wait=3600), headers={"tenant": "B"})
    import sys
    assert "opentelemetry" not in sys.modules

    start_tracing()
    from opentelemetry import trace
    with trace.get_tracer("web").start_as_current_span("request"):
        sagas.send(Ordered(tenant="A", number=42, secret="hush", wait=1), headers={"tenant": "A"})
        sagas.send(Broken(secret="hush"))
"""


@pytest.fixture
def run_traced(sqlite_url, any_broker_url, new_endpoint, saga_worker, saga_wait, tmp_path):
    """Run a script, then a worker until all those spans have ended. Gives the spans and worker."""
    settings = isolated_settings(any_broker_url, new_endpoint(any_broker_url)) | {
        "imports": ["celery_sagas.plugin"],
        "sagas_modules": ["tests.contrib.traced_app"],
        "sagas_database_url": sqlite_url,
        "sagas_propagate_headers": ["tenant"],
    }
    file = tmp_path / "spans"

    def run(script, awaited, more=""):
        project = f"from celery import Celery\napp = Celery()\napp.conf.update({settings!r})\n"
        (tmp_path / "project.py").write_text(project + textwrap.dedent(more))
        python("-c", textwrap.dedent(script), env={"SPANS": str(file), "PYTHONPATH": str(tmp_path)})
        worker = saga_worker("project", cwd=tmp_path, env={"SPANS": str(file)}, concurrency=1)
        saga_wait(
            lambda: all(
                file.read_text().count(f'"name": "{n}"') >= awaited.count(n) for n in awaited
            )
        )
        return [json.loads(line) for line in file.read_text().splitlines()], worker

    return run


def test_with_settings_alone_trace_and_tenant_reach_a_timeouts_task(run_traced):
    spans, worker = run_traced(SEND, ["run remind"])

    trace_id = spans[0]["context"]["trace_id"]
    ours = {span["name"]: span for span in spans if span["context"]["trace_id"] == trace_id}
    path = [ours[name] for name in ("request", "handle Ordered", "timeout Remind", "run remind")]
    _, handled, fired, _ = path
    assert [span["parent_id"] for span in path[1:]] == [s["context"]["span_id"] for s in path[:-1]]
    assert [link["context"]["span_id"] for link in fired["links"]] == [fired["parent_id"]]
    operations = [span["attributes"]["messaging.operation.name"] for span in path[1:]]
    assert operations == ["handle", "timeout", "run"]
    assert handled["attributes"]["saga.type"] == "Reminder"
    assert "A" in handled["attributes"]["saga.key"]
    assert ours["handle Broken"]["attributes"]["error.type"] == "ValueError"
    others = [span for span in spans if span["context"]["trace_id"] != trace_id]
    assert {span["name"] for span in others} == {"handle Ordered"}
    assert all("B" in span["attributes"]["saga.key"] for span in others)
    assert "hush" not in json.dumps(spans)
    assert "reminded A" in worker.logs() and "reminded B" not in worker.logs()


INSTRUMENT = """
    from opentelemetry.instrumentation.celery import CeleryInstrumentor
    CeleryInstrumentor().instrument()
"""
ENQUEUE = """
    from celery_sagas.plugin import sagas
    from opentelemetry import trace
    from project import app
    from tests.contrib.traced_app import Ordered, remind, start_tracing

    sagas.migrate()
    start_tracing()
    with trace.get_tracer("web").start_as_current_span("request") as request:
        sagas.enqueue(remind.s("A"))
        sagas.send(Ordered(tenant="A", number=1, secret="", wait=0), headers={"tenant": "A"})
        assert trace.get_current_span() is request
"""


def test_celerys_instrumentation_makes_one_producer_span_where_the_task_is_sent(run_traced):
    spans, worker = run_traced(ENQUEUE, ["run/remind"] * 2, INSTRUMENT)
    by_id = {span["context"]["span_id"]: span for span in spans}

    def path(span):
        return (
            [*path(by_id[span["parent_id"]]), span["name"]] if span["parent_id"] else [span["name"]]
        )

    assert sorted(path(span) for span in spans if span["name"] == "run/remind") == [
        ["request", "apply_async/remind", "run/remind"],
        ["request", "handle Ordered", "timeout Remind", "apply_async/remind", "run/remind"],
    ]
    assert [span["name"] for span in spans].count("apply_async/remind") == 2
    assert "no existing span" not in worker.logs()


SENTRY = """
    import sentry_sdk
    from celery import Celery
    from celery_sagas.broker import signatures

    sentry_sdk.init(traces_sample_rate=1.0)
    app = Celery("shop", broker="memory://")
    def mail(): ...
    task, tasks = app.task(mail), signatures.CeleryTasks(app)
    sentry_sdk.continue_trace({"sentry-trace": f"{'ab' * 16}-{'cd' * 8}-1"})
    with sentry_sdk.start_span(name="request") as request:
        body = tasks.prepare(tasks.capture(task.s()), {}, "id").body
    sentry_sdk.continue_trace({"sentry-trace": f"{'ef' * 16}-{'cd' * 8}-1"})
    signatures.publish(app, body)
    headers = app.connection().SimpleQueue("celery").get(timeout=1).headers
    print(headers["sentry-trace"].startswith(request.trace_id), "ef" * 16 in str(headers))
"""


def test_a_task_is_in_the_sentry_trace_of_its_sender_and_not_of_its_publisher():
    assert python("-c", textwrap.dedent(SENTRY), env={"SENTRY_DSN": ""}) == "True False\n"


class Shipped(Message):
    number: str
    address: str


class Shipment(Saga, key="number"):
    number: str

    @starts
    def shipped(self, message: Shipped, ctx: Context) -> None:
        logging.getLogger("shop").warning("inside")
        logging.getLogger("shop").warning("own key", extra={"key": "mine"})


def test_log_records_in_a_handler_name_the_saga_but_not_the_payload(sqlite_url, caplog):
    app = Celery("shop", broker="memory://", set_as_current=False)
    app.conf.sagas_database_url = sqlite_url
    sagas = Sagas(app)
    sagas.register(Shipment)
    sagas.migrate()
    message_id = sagas.send(Shipped(number="S-1", address="hush"))
    sagas._parts.loop.work()
    sagas.close()
    logging.getLogger("shop").warning("outside")

    inside, own, outside = (record for record in caplog.records if record.name == "shop")
    assert logging.Formatter("%(saga)s %(key)s %(message_id)s").format(inside) == (
        f"Shipment S-1 {message_id}"
    )
    assert "hush" not in repr(vars(inside))
    assert (own.saga, own.key) == ("Shipment", "mine")
    assert not hasattr(outside, "saga")


FACTORY = """
    import copy, logging, pickle
    from celery_sagas.worker.logs import tag_records

    class Before(logging.LogRecord):
        before = True

    logging.setLogRecordFactory(Before)
    tag_records()

    class After(logging.getLogRecordFactory()):
        pass

    plain = logging.makeLogRecord({"msg": "%s", "args": ("kept",)})
    assert pickle.loads(pickle.dumps(plain)).getMessage() == "kept"
    logging.setLogRecordFactory(After)
    record = copy.copy(logging.makeLogRecord({"msg": "kept"}))
    print(type(record).__name__, record.before, record.getMessage())
"""


def test_the_record_factory_can_be_subclassed_and_its_records_pickled():
    assert python("-c", textwrap.dedent(FACTORY)) == "After True kept\n"


FOLLOW = """
    import json, sys
    from opentelemetry import propagate
    from opentelemetry.sdk.trace import TracerProvider

    tracer = TracerProvider().get_tracer("celery")
    for headers in json.loads(sys.argv[1]):
        span = tracer.start_span("run", propagate.extract(headers))
        print(span.is_recording() and f"{span.get_span_context().trace_id:032x}")
"""


def test_our_own_tasks_begin_no_trace(deploy, sqlite_url, redis_url):
    """Celery's instrumentation continues the trace that a task's headers name, as FOLLOW does."""
    site, trace_id = deploy("tests.contrib.watched_app", sqlite_url, redis_url), "ab" * 16
    site.sagas.send(Shipped(number="1", address=""))
    with Connection(redis_url) as connection, Client(redis_url) as client:
        queue = connection.SimpleQueue(site.endpoint, no_ack=True)
        wake_up = queue.get(timeout=60)
        for headers in {}, {"traceparent": f"00-{trace_id}-{'cd' * 8}-01"}:
            client.send(Shipped(number="1", address=""), to=site.endpoint, headers=headers)
        sent = [each.headers for each in (wake_up, queue.get(timeout=60), queue.get(timeout=60))]

    assert [each["task"].partition(".")[2] for each in sent] == ["wake", "receive", "receive"]
    printed = python("-c", textwrap.dedent(FOLLOW), json.dumps(sent))
    assert printed.split() == ["False", "False", trace_id]


def test_the_span_of_a_tasks_result_has_no_type_parameter():
    script = """
        from celery import Celery
        from opentelemetry import trace
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import ConsoleSpanExporter, SimpleSpanProcessor
        from celery_sagas import Flow, Sagas, workflow
        from celery_sagas.testing import Harness

        provider = TracerProvider()
        exporter = ConsoleSpanExporter(formatter=lambda span: span.name + "\\n")
        provider.add_span_processor(SimpleSpanProcessor(exporter))
        trace.set_tracer_provider(provider)
        app = Celery("billing", broker="memory://")
        sagas = Sagas(app)

        @sagas.register
        @workflow
        async def invoice(flow: Flow, number: str) -> None:
            await flow.call(app.signature("remind"))

        with Harness(sagas) as harness:
            harness.stub("remind", returns=1)
            invoice.delay("A-1")
    """
    assert "handle TaskSucceeded" in python("-c", textwrap.dedent(script)).splitlines()
