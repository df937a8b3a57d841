"""An app that sets its tracer provider late, in the pool's children, and writes spans to a file."""

import os

from celery import shared_task, signals

from celery_sagas import Context, Message, Saga, on_timeout, starts
from celery_sagas.plugin import sagas


class Ordered(Message):
    tenant: str
    number: int
    secret: str
    wait: float


class Remind(Message):
    pass


@shared_task(name="remind")
def remind(tenant):
    print(f"reminded {tenant}")


class Reminder(Saga, key=("tenant", "number")):
    tenant: str
    number: int

    @starts
    def ordered(self, message: Ordered, ctx: Context) -> None:
        ctx.request_timeout(Remind(), delay=message.wait)

    @on_timeout
    def due(self, timeout: Remind, ctx: Context) -> None:
        ctx.enqueue(remind.s(ctx.headers["tenant"]))


class Broken(Message):
    secret: str


@sagas.handler
def broken(message: Broken, ctx: Context) -> None:
    raise ValueError(message.secret)


@signals.worker_process_init.connect
def start_tracing(**_):
    from opentelemetry import trace
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import ConsoleSpanExporter, SimpleSpanProcessor

    file = open(os.environ["SPANS"], "a")  # noqa: SIM115
    exporter = ConsoleSpanExporter(out=file, formatter=lambda span: span.to_json(None) + "\n")
    provider = TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    trace.set_tracer_provider(provider)
