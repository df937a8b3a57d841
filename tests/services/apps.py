"""A shop and a warehouse. `role` says which of them an endpoint is."""

from kombu import Exchange, Queue

from celery_sagas import Flow, Message, Saga, handles, on_timeout, starts, workflow
from tests.tasks.work import Journal


class PlaceOrder(Message):
    order: str
    publish: bool = False


class Reserve(Message):
    item: str
    order: str


class OrderPlaced(Message):
    item: str


class Answer(Message):
    order: str
    step: str


class Pack(Message):
    item: str


class Tick(Message):
    pass


class Watch(Message):
    name: str


class Note(Message):
    text: str
    reply: bool = False


class Order(Saga, key="order"):
    order: str
    steps: list[str] = []
    tenant: str | None = None

    @starts
    def place(self, message: PlaceOrder, ctx):
        item = f"item-{self.order}"
        if message.publish:
            ctx.publish(OrderPlaced(item=item))
        else:
            ctx.send(Reserve(item=item, order=self.order))

    @handles
    def answered(self, message: Answer, ctx):
        self.steps.append(message.step)
        self.tenant = ctx.headers.get("tenant")


class Stock(Saga, key="item"):
    item: str

    @starts
    def reserve(self, message: Reserve | OrderPlaced, ctx):
        ctx.reply(Answer(order="wrong", step="reserved"))

    @handles
    def pack(self, message: Pack, ctx):
        ctx.reply_to_originator(Answer(order="wrong", step="packed"))
        ctx.request_timeout(Tick(), delay=0.3)

    @on_timeout
    def ship(self, timeout: Tick, ctx):
        ctx.reply_to_originator(Answer(order="wrong", step="shipped"))


class Audit(Saga, key="item"):
    item: str
    events: int = 0

    @starts
    def seen(self, message: OrderPlaced, ctx):
        self.events += 1


class Clock(Saga, key="name"):
    name: str
    started: int = 0
    fired_on: list[str] = []

    @starts
    def watch(self, message: Watch, ctx):
        self.started += 1
        ctx.request_timeout(Tick(), delay=0.2)

    @on_timeout
    def tick(self, timeout: Tick, ctx):
        self.fired_on.append(ROLE[0])


@workflow(key="name")
async def greet(flow: Flow, name: str) -> None:
    await flow.sleep(3600)


ROLE = []


def register(sagas, app):
    ROLE[:] = [app.conf.role]
    if (arguments := app.conf.get("endpoint_arguments")) is not None:
        name = app.conf.sagas_endpoint
        app.conf.task_queues = [Queue(name, Exchange(name), name, queue_arguments=arguments)]
    sagas.register(Clock, *((Order, Audit) if app.conf.role == "shop" else (Stock,)))
    if app.conf.get("greets"):
        sagas.register(greet)

    @sagas.handler
    def note(message: Note, ctx):
        if message.reply:
            ctx.reply(Note(text=f"{message.text} answered"))
        Journal(app.conf.journal).add(
            message.text, role=app.conf.role, id=ctx.message_id, headers=dict(ctx.headers)
        )
