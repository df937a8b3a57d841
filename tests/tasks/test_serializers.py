import pickle
from datetime import datetime
from decimal import Decimal
from pathlib import Path
from typing import Any
from zoneinfo import ZoneInfo

import pytest
from celery import Celery, chord, group
from hypothesis import given, settings
from hypothesis import strategies as st
from kombu.utils import json
from pydantic import SecretStr

from celery_sagas import InvalidArgument, Message, Saga, Sagas, TaskSucceeded, starts
from celery_sagas.api import codec, results
from celery_sagas.broker import signatures
from celery_sagas.testing import Harness
from tests.tasks.pickling import Parcel, Weigh

pytestmark = pytest.mark.slow

SHAPED = {1: (2, {3}), "raw": b"\xff", "__type__": "x"}
NINE = datetime(2031, 3, 8, 9, tzinfo=ZoneInfo("America/New_York"))
keys = st.recursive(st.integers() | st.text() | st.binary(), lambda inner: st.tuples(inner, inner))
values = st.recursive(
    keys | st.none() | st.floats(allow_nan=False) | st.frozensets(keys, max_size=2),
    lambda inner: st.lists(inner) | st.tuples(inner) | st.dictionaries(keys, inner, max_size=1),
    max_leaves=6,
)
quick = settings(derandomize=True, database=None, deadline=None, max_examples=100)


def nothing(*args, **kwargs): ...


def make_app(**config):
    app = Celery("shop", broker="memory://", backend="cache+memory://", set_as_current=False)
    app.conf.update(config)
    for name, options in {"pickled": {"serializer": "pickle"}, "usual": {}}.items():
        app.task(name=name, shared=False, lazy=False, **options)(nothing)
    return app


def stored(signature):
    tasks = signatures.CeleryTasks(signature.app)
    return tasks.prepare(tasks.capture(signature), {}, "id").body


def published(signature):
    """The first message's arguments and the rest of its canvas, as a worker decodes them."""
    with signature.app.connection_for_write() as connection:
        queue = connection.SimpleQueue("celery", accept=["json", "pickle", "application/x-yaml"])
        queue.clear()
        signature.apply_async()
        message = queue.get(timeout=1)
        message.accept = {message.content_type}
        args, kwargs, rest = message.decode()
    later = [*(rest["chain"] or ()), *(rest["callbacks"] or ()), *filter(None, [rest["chord"]])]
    return list(args), kwargs, [list(each["args"]) for each in later]


@pytest.mark.parametrize(
    "make",
    [
        lambda s: s("pickled", (SHAPED, NINE), {"parcel": Parcel(3)}),
        lambda s: s("usual", ({1: (2, 3)}, NINE, Decimal("1.10"))),
        lambda s: s("usual", (SHAPED,), serializer="pickle"),
        lambda s: s("pickled", ({1: (2, 3)},), serializer="json"),
        lambda s: s("usual", ({1: (2, 3)},), serializer="yaml"),
        lambda s: s("routed", (SHAPED,)),
        lambda s: s("pickled", (SHAPED,)) | s("pickled", (Parcel(3),)),
        lambda s: s("usual", ((1, 2),)) | s("pickled", ({1: 2},)),
        lambda s: s("pickled", link=s("pickled", (SHAPED,))),
        lambda s: group(s("pickled", (SHAPED,)), s("usual")),
        lambda s: chord([s("pickled", (SHAPED,))], s("pickled", (SHAPED,))),
    ],
)
def test_arguments_arrive_as_celery_itself_delivers_them(make):
    routes = {"routed": {"serializer": "pickle"}}
    app = make_app(accept_content=["json", "pickle"], task_routes=routes)
    ours = signatures.load(app, stored(make(app.signature)))
    assert repr(published(ours)) == repr(published(make(app.signature)))


@quick
@given(values)
def test_built_in_containers_are_kept_with_no_unpickling(value):
    app = make_app()
    (back,) = signatures.load(app, stored(app.signature("pickled", (value,)))).args
    assert back == value
    assert type(back) is type(value)


def test_a_signature_as_an_argument_can_still_be_called():
    app = make_app()
    body = stored(app.signature("pickled", (app.signature("usual", (1,)),)))
    assert signatures.load(app, body).args[0].clone((0,)).args == (0, 1)


@pytest.mark.parametrize("serializer", ["json", "pickle"])
def test_what_json_holds_is_stored_as_plain_json(serializer):
    app = make_app(task_serializer=serializer)
    arguments = [1, {"a": [Decimal(1), b"\xff"]}]
    assert json.loads(stored(app.signature("usual", arguments)))["args"] == arguments


def test_only_the_value_that_json_would_change_is_tagged():
    body = stored(make_app().signature("pickled", ("A-1", {"size": (2, 3)})))
    size = {"__type__": "celery_sagas.tuple", "__value__": [2, 3]}
    assert json.loads(body, object_hook=None)["args"] == ["A-1", {"size": size}]


def test_the_tree_that_format_2_stored_is_read():
    app = make_app(accept_content=["json", "pickle"])
    body = Path(__file__).with_name("format_2_signature.json").read_bytes()
    *arguments, inner = signatures.load(app, body).args
    assert repr(arguments) == repr([SHAPED, NINE, Decimal("1.1")])
    assert inner.clone((0,)).args == (0, 1)


def test_an_object_is_unpickled_only_by_an_app_that_accepts_pickle(monkeypatch):
    body = stored(make_app(accept_content=["pickle"]).signature("pickled", (Parcel(3),)))
    monkeypatch.delattr(pickle, "loads")
    with pytest.raises(ValueError, match="accept_content"):
        signatures.load(make_app(), body)
    with pytest.raises(InvalidArgument, match=r"Parcel .* accept_content"):
        stored(make_app().signature("pickled", (Parcel(3),)))


def test_data_that_looks_like_the_stored_form_stays_data():
    app = make_app(accept_content=["json", "pickle"])
    lookalike = json.loads(stored(app.signature("pickled", (Parcel(3),))), object_hook=None)
    assert signatures.load(app, stored(app.signature("pickled", (lookalike,)))).args == [lookalike]
    for posing in (
        app.signature("usual", (lookalike,)),
        app.signature("pickled", ((1,),), headers={"note": lookalike["args"]}),
    ):
        with pytest.raises(InvalidArgument, match=r"cannot be stored .* is reserved"):
            stored(posing)


def test_a_step_that_an_earlier_one_could_not_carry_is_refused():
    s = make_app().signature
    with pytest.raises(InvalidArgument, match="pickled cannot be sent as json"):
        stored(s("usual") | s("pickled", ({1, 2},)))


@quick
@given(values)
def test_a_results_containers_and_bytes_are_restored(value):
    data, shapes = results.split(value)
    body = {"task": "t", "task_id": "1", "result": data, results.SHAPES: shapes}
    assert codec.load(TaskSucceeded, codec.plain_json(body)).result == value


@pytest.mark.parametrize("lost", [SecretStr("s3cret"), object()])
def test_a_result_that_would_be_lost_is_refused_with_its_path(lost):
    with pytest.raises(ValueError, match=r"^result\.a\.0 would change"):
        results.split({"a": [lost]})


class Begin(Message):
    id: str


def booking(app, task, taken, seen):
    class Booking(Saga, key="id"):
        id: str

        @starts
        def begin(self, message: Begin, ctx):
            ctx.call(app.signature(task), on_success=self.booked, undo=app.signature("pickled"))

        def booked(self, outcome: TaskSucceeded[taken], ctx):
            seen.append(outcome.result)
            ctx.abort()

    sagas = Sagas(app)
    sagas.register(Booking)
    return sagas


RESULTS = pytest.mark.parametrize(
    ("task", "returned", "taken", "for_saga", "for_undo"),
    [
        ("pickled", SHAPED, Any, SHAPED, SHAPED),
        ("pickled", Parcel(3), Parcel, Parcel(3), Parcel(3)),
        ("pickled", {1: 2}, dict[str, int], {"1": 2}, {1: 2}),
        ("usual", {1: (2, b"\xff")}, Any, {"1": [2, b"\xff"]}, {"1": [2, b"\xff"]}),
        ("usual", Decimal("1.10"), Any, "1.10", Decimal("1.10")),
        ("usual", b"\xff", bytes, b"\xff", b"\xff"),
    ],
)


@RESULTS
def test_a_stubs_result_comes_by_its_tasks_serializer(task, returned, taken, for_saga, for_undo):
    seen = []
    with Harness(booking(make_app(accept_content=["json", "pickle"]), task, taken, seen)) as h:
        h.stub(task, returns=returned)
        h.send(Begin(id="1"))
    assert (seen, h.tasks[1].args) == ([for_saga], (for_undo,))


@RESULTS
def test_an_eager_result_comes_by_its_tasks_serializer(
    sqlite_url, task, returned, taken, for_saga, for_undo
):
    eager = {"task_always_eager": True, "task_eager_propagates": True}
    app = make_app(accept_content=["json", "pickle"], sagas_database_url=sqlite_url, **eager)
    seen, given_to_tasks = [], []
    sagas = booking(app, task, taken, seen)
    for name in ("pickled", "usual"):
        app.tasks[name].run = lambda *args: given_to_tasks.append(args) or returned
    sagas.migrate()
    sagas.send(Begin(id="1"))
    sagas.close()
    assert (seen, given_to_tasks) == ([for_saga], [(), (for_undo,)])


def test_a_worker_gives_a_pickled_result_to_the_saga_and_the_undo(deploy, sqlite_url, redis_url):
    site = deploy("tests.tasks.pickling", sqlite_url, redis_url, accept_content=["json", "pickle"])
    site.worker(pool="solo", env={"C_FORCE_ROOT": "1"})
    site.sagas.send(Weigh(id="first"))

    def started():
        found = {key for (key,) in site.sql("select s.key from celery_sagas_sagas s")}
        return len(found) == 3 and found

    weights = repr({1: (3, {b"\xff"})})
    assert site.wait_until(started, "two more sagas") == {"first", weights, f"saga {weights}"}
