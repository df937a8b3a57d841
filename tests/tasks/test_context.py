"""A saga's tasks carry the context of whoever started it, and other tasks their sender's."""

import logging

import pytest
from celery import signals

from celery_sagas import (
    Abort,
    CallFailed,
    Client,
    Context,
    Flow,
    InvalidArgument,
    Message,
    RetryPolicy,
    Saga,
    Sagas,
    TaskSucceeded,
    on_timeout,
    starts,
    workflow,
)
from celery_sagas.testing import Harness
from tests.support.site import deployed
from tests.tasks.stamping import (
    Dropping,
    Stamping,
    as_tenant,
    base_that,
    make_app,
    received,
    stamped,
    tenant,
)
from tests.tasks.work import Journal

DAY = 86_400


class Begin(Message):
    id: str


class Poke(Message):
    id: str


class BeginChild(Message):
    id: str


def running(app, *parts):
    sagas = Sagas(app)
    for part in parts:
        sagas.register(part)
    return Harness(sagas)


def tenants(harness):
    return [(task.name, task.headers.get("tenant")) for task in harness.tasks]


def test_a_class_sagas_tasks_are_its_starters_many_turns_later(app):
    class Trip(Saga, key="id"):
        id: str

        @starts
        def begin(self, message: Begin, ctx: Context) -> None:
            ctx.request_timeout(Poke(id=self.id), delay=DAY)

        @on_timeout
        def due(self, timeout: Poke, ctx: Context) -> None:
            ctx.call(app.signature("a"), on_success=self.booked, undo=app.signature("c"))

        def booked(self, outcome: TaskSucceeded[None], ctx: Context) -> None:
            ctx.enqueue(app.signature("b"))
            ctx.abort()

    with running(app, Trip) as harness:
        harness.stub("a")
        for name in ("acme", "42"):
            with as_tenant(name):
                harness.send(Begin(id=name))
            harness.advance(2 * DAY)

    assert tenants(harness) == [(task, name) for name in ("acme", "42") for task in "abc"]


def test_a_workflow_keeps_its_context_whoever_writes_to_it_and_gives_it_to_its_children(app):
    @workflow(key="id")
    async def child(flow: Flow, begin: BeginChild) -> None:
        await flow.sleep(DAY)
        await flow.call(app.signature("c"))

    @workflow(key="id", receives=[Poke])
    async def parent(flow: Flow, begin: Begin) -> None:
        await flow.receive(Poke)
        flow.enqueue(app.signature("a"))
        await flow.call(app.signature("b"))
        await flow.call(BeginChild(id="called"))
        flow.send(BeginChild(id="sent"))

    with running(app, parent, child) as harness:
        harness.stub("b")
        harness.stub("c")
        with as_tenant("acme"):
            harness.send(Begin(id="1"))
        with as_tenant("support"):
            harness.send(Poke(id="1"))
            harness.advance(3 * DAY)

    assert tenants(harness) == [(task, "acme") for task in "abcc"]


def later(app, make):
    """A workflow that calls `make()` a day after its start."""

    @workflow(key="id")
    async def waits(flow: Flow, begin: Begin) -> None:
        await flow.sleep(DAY)
        try:
            await flow.call(make())
        except CallFailed as error:
            flow.publish(Poke(id=str(error)))

    return running(app, waits)


def test_a_restart_keeps_the_context(app):
    @workflow(key="id")
    async def rounds(flow: Flow, begin: Begin) -> None:
        flow.enqueue(app.signature("a"))
        await flow.sleep(DAY)
        flow.restart(begin)

    with running(app, rounds) as harness:
        with as_tenant("acme"):
            harness.send(Begin(id="1"))
        harness.advance(2 * DAY)

    assert tenants(harness) == [("a", "acme")] * 3


def test_a_real_task_as_a_stub_gets_the_headers_in_each_member_of_a_canvas(app):
    seen = []

    @app.task(bind=True, shared=False)
    def stub(self, *args):
        seen.append(self.request.headers["tenant"])

    s = app.signature
    with later(app, lambda: s("a") | s("b") | s("c")) as harness:
        for name in "abc":
            harness.stub(name, returns=stub)
        with as_tenant("acme"):
            harness.send(Begin(id="1"))
        harness.advance(DAY)

    assert seen == ["acme"] * 3


def test_a_header_that_the_starter_lacked_is_not_taken_from_the_worker(connect):
    def stamp(sender, headers, **_):
        headers.update({"tenant": tenant.get()} if tenant.get() != "public" else {})
        headers.update({"about": "a"} if sender == "a" else {})

    app = make_app()
    connect(signals.before_task_publish, stamp)
    with later(app, lambda: app.signature("a")) as harness:
        harness.send(Begin(id="1"))
        with as_tenant("left over"):
            harness.advance(DAY)

    assert [task.headers for task in harness.tasks] == [{"about": "a"}]


@pytest.mark.parametrize(
    ("on_message", "on_signature"),
    [({"celery_sagas.context.tenant": "zenith"}, {}), ({}, {"tenant": "zenith"})],
)
def test_another_tenant_can_be_named(app, on_message, on_signature):
    with later(app, lambda: app.signature("a", headers=on_signature)) as harness:
        with as_tenant("acme"):
            harness.send(Begin(id="1"), headers=on_message)
        harness.advance(DAY)

    assert tenants(harness) == [("a", "zenith")]


ZENITH = {"tenant": "zenith"}


@pytest.mark.parametrize(
    ("call", "undo", "expected"),
    [
        (lambda s: s("a", headers=ZENITH), "task", "zenith"),
        (lambda s: s("a", headers=ZENITH), "chain", "zenith"),
        (lambda s: s("a", headers=ZENITH), "workflow", "zenith"),
        (lambda s: s("a", headers={"tenant": "42"}), "message", "42"),
        (lambda s: s("a", headers={"other": "header"}), "message", "acme"),
        (lambda s: s("a") | s("b", headers=ZENITH), "task", "zenith"),
        (lambda s: (s("a") | s("b")).set(headers=ZENITH), "task", "zenith"),
        (lambda s: s("a", headers={"tenant": "other"}) | s("b", headers=ZENITH), "task", "acme"),
    ],
)
def test_an_undo_inherits_the_headers_of_its_calls_signature(app, call, undo, expected):
    @workflow(key="id")
    async def undoes(flow: Flow, begin: BeginChild) -> None:
        await flow.call(app.signature("c"))

    undos = {
        "task": lambda: app.signature("c"),
        "chain": lambda: app.signature("b") | app.signature("c"),
        "message": lambda: BeginChild(id="1"),
        "workflow": lambda: undoes.si(BeginChild(id="1")),
    }

    assert undone(app, lambda: call(app.signature), undos[undo], undoes)["tenant"] == expected


def undone(app, call, undo, *parts):
    """The headers of the task `c`, once a workflow of acme's has made the call and aborted."""

    @workflow(key="id")
    async def aborts(flow: Flow, begin: Begin) -> None:
        await flow.call(call(), undo=undo())
        raise Abort

    seen = []

    @app.task(bind=True, shared=False)
    def stub(self, *args):
        seen.append(self.request.headers)

    with running(app, aborts, *parts) as harness:
        harness.stub("a"), harness.stub("b"), harness.stub("c", returns=stub)
        with as_tenant("acme"):
            harness.send(Begin(id="1"), headers={"locale": "en"})
    [headers] = seen
    return headers


def test_an_undos_own_header_wins_and_its_calls_wins_over_a_propagated_one(app):
    app.conf.sagas_propagate_headers = ["locale"]
    call = app.signature("a", headers=ZENITH | {"locale": "fr"})
    undo = app.signature("c", headers={"tenant": "own"})

    headers = undone(app, lambda: call, lambda: undo)

    assert (headers["tenant"], headers["locale"]) == ("own", "fr")


def test_a_base_class_that_raises_after_it_has_sent_the_probe_still_gives_the_context():
    def audited(publish, args, kwargs, options):
        return publish(args, kwargs, **stamped(options)), kwargs["user"]

    app = make_app(base=base_that(audited))
    with later(app, lambda: app.signature("a", kwargs={"user": 7})) as harness:
        with as_tenant("acme"):
            harness.send(Begin(id="1"))
        harness.advance(DAY)

    assert tenants(harness) == [("a", "acme")]


def test_a_base_class_that_refuses_the_probe_does_not_stop_a_message(caplog):
    app = make_app(base=base_that(lambda publish, a, k, o: publish(a, k, headers=k["to"], **o)))

    with later(app, lambda: app.signature("a")) as harness, caplog.at_level(logging.WARNING):
        harness.send(Begin(id="1"))
        assert len(harness.timeouts) == 1

    assert "gave no context" in caplog.text


def test_a_client_sends_its_context():
    app = make_app(base=Stamping)

    with as_tenant("acme"), Client(app) as client:
        client.send(Begin(id="1"), to=app.conf.task_default_queue)

    (message,) = received(app)
    assert message.decode()[0][0]["headers"] == {"celery_sagas.context.tenant": "acme"}


def test_each_occurrence_of_a_rule_is_its_senders_and_has_ids_of_its_own(app):
    seen = []

    @app.task(bind=True, shared=False)
    def stub(self, *args):
        seen.append((self.request.id, self.request.headers["tenant"]))

    with running(app) as harness:
        harness.stub("a", returns=stub), harness.stub("b", returns=stub)
        with as_tenant("acme"):
            steps = app.signature("a") | app.signature("b")
            first = harness.sagas.schedule(steps, cron="0 3 * * *", key="nightly")
        harness.advance(2 * DAY)

    ids, names = zip(*seen, strict=True)
    assert (names, len(set(ids)), ids[1]) == (("acme",) * 4, 4, first)


def test_a_task_that_its_base_class_drops_is_not_stored_and_fails_a_call():
    app = make_app(base=Dropping)
    dropped = app.signature("a", ("again",))

    with later(app, lambda: dropped) as harness:
        assert harness.sagas.enqueue(dropped.clone(task_id="own")) == "own"
        harness.sagas.schedule(dropped, delay=60)
        with pytest.raises(InvalidArgument, match="no task for cron= to repeat"):
            harness.sagas.schedule(dropped, cron="0 3 * * *", key="nightly")
        harness.send(Begin(id="1"))
        harness.advance(DAY)

        assert (harness.tasks, harness.calls, harness.failed) == ([], [], [])
        [told] = harness.messages(Poke)
        assert told.id == "a failed: The apply_async of a published nothing."


def register(sagas, app):
    """A base class that has the tenant only while its task runs, and tasks that replace theirs."""

    class Restoring(Stamping):
        def __call__(self, *args, **kwargs):
            with as_tenant(self.request.get("tenant")):
                return super().__call__(*args, **kwargs)

    @app.task(name="outer", base=Restoring, bind=True, shared=False)
    def outer(self):
        raise self.replace(inner.s())

    @app.task(name="inner", base=Restoring, shared=False)
    def inner():
        journal = Journal(app.conf.journal)
        journal.add(tenant.get())
        if len(journal.labels("")) == 1:
            raise ValueError("Not yet.")


def test_a_replacement_that_is_published_again_keeps_its_tenant(sqlite_url, redis_url, tmp_path):
    with deployed(__name__, sqlite_url, redis_url, journal=str(tmp_path)) as site:
        with as_tenant("acme"):
            site.sagas.enqueue(site.app.tasks["outer"].s(), retry=RetryPolicy(delay=0))
        site.worker(pool="solo")
        site.wait_until(lambda: not site.sagas.calls.list())

    assert Journal(tmp_path).labels("") == ["acme"] * 2
