"""A task's publishing hooks run once, where it is sent, and it arrives as after `delay()`."""

import uuid
from datetime import datetime, timedelta, timezone

import pytest
import time_machine
from celery import chord, group, signals
from kombu.utils import json

from celery_sagas import InvalidArgument
from celery_sagas.broker import signatures
from celery_sagas.engine.ports import NothingPublished
from tests.tasks.stamping import (
    Dropping,
    Stamping,
    StampingApp,
    as_tenant,
    base_that,
    make_app,
    received,
    tenant,
)


def stored(signature, app=None, headers=None):
    tasks = signatures.CeleryTasks(app or signature.app)
    with as_tenant("acme"):
        return tasks.prepare(tasks.capture(signature), headers or {}, uuid.uuid4().hex)


def enqueued(signature, queue=None):
    signatures.publish(signature.app, stored(signature).body)
    return received(signature.app, queue)


def delayed(signature, queue=None):
    with as_tenant("acme"):
        signature.apply_async()
    return received(signature.app, queue)


def comparable(messages):
    varying = ("id", "root_id", "group", "argsrepr", "kwargsrepr")
    return [
        (
            {name: value for name, value in each.headers.items() if name not in varying},
            each.decode()[:2],
            each.properties.get("priority"),
        )
        for each in messages
    ]


SHAPES = {
    "task": lambda s: s("a", (1,), {"b": 2}, headers={"note": "n"}, priority=3),
    "chain": lambda s: s("a") | s("b") | s("c"),
    "chain with headers": lambda s: (s("a") | s("b")).set(headers={"note": "n"}),
    "group": lambda s: group(s("a"), s("b") | s("c")),
    "chord": lambda s: chord([s("a"), s("b")], s("c")).clone((1,)),
    "chord with no header": lambda s: chord([], s("c"), app=s("c").app),
    "stamped": lambda s: s("a", stamped_headers=["order"], order=7),
}


@pytest.mark.parametrize("shape", SHAPES)
def test_the_messages_are_those_that_delay_publishes(app, shape):
    ours = enqueued(SHAPES[shape](app.signature))

    assert {each.headers["tenant"] for each in ours} == {"acme"}
    assert comparable(ours) == comparable(delayed(SHAPES[shape](app.signature)))


def test_later_members_carry_the_senders_headers(app):
    s = app.signature
    (first,) = enqueued(s("a") | s("b") | s("c"))
    (member,) = enqueued(chord([s("a")], s("c")))

    later = [*first.decode()[2]["chain"], member.decode()[2]["chord"]]
    assert [each["options"]["headers"] for each in later] == [{"tenant": "acme"}] * 3


def test_the_task_that_polls_for_a_chords_header_is_the_senders_too(tmp_path):
    app = make_app(base=Stamping, result_backend=f"file://{tmp_path}")

    messages = enqueued(chord([app.signature("a")], app.signature("c")))

    found = {each.headers["task"]: each.headers["tenant"] for each in messages}
    assert found == {"celery.chord_unlock": "acme", "a": "acme"}


def test_each_hook_runs_once_and_sees_the_id_that_the_task_gets(connect):
    seen = []

    def counting(publish, args, kwargs, options):
        seen.append(("apply_async", options["task_id"]))
        return publish(args, kwargs, **options)

    app = make_app(base=base_that(counting))
    connect(
        signals.before_task_publish, lambda headers, **_: seen.append(("before", headers["id"]))
    )
    connect(signals.after_task_publish, lambda headers, **_: seen.append(("after", headers["id"])))

    task = stored(app.signature("a"))
    before_publishing = list(seen)
    for _ in range(2):
        signatures.publish(app, task.body)

    assert seen == before_publishing
    assert seen == [(hook, task.id) for hook in ("apply_async", "before", "after")]
    assert [each.headers["id"] for each in received(app)] == [task.id] * 2


def test_delay_still_runs_its_hooks_afterwards(app):
    enqueued(app.signature("a"))

    assert [each.headers["tenant"] for each in delayed(app.signature("a"))] == ["acme"]


@pytest.mark.parametrize("eager", [False, True])
def test_capturing_uses_no_broker_and_no_backend_and_runs_no_task(app, monkeypatch, eager):
    def refuse(*args, **kwargs):
        raise AssertionError("This was not to be used.")

    app.conf.update(task_send_sent_event=True, task_always_eager=eager)
    monkeypatch.setattr("kombu.transport.memory.Transport.establish_connection", refuse)
    monkeypatch.setattr(app, "_get_backend", refuse)
    monkeypatch.setattr("celery.app.trace.build_tracer", refuse)

    task = stored(app.signature("a", countdown=5) | app.signature("b"))

    assert json.loads(task.body)["kwargs"]["tasks"][0]["options"]["headers"] == {"tenant": "acme"}


def test_a_relative_expiry_counts_from_publishing(app):
    task, later = stored(app.signature("a", expires=60)), datetime(2040, 1, 1, tzinfo=timezone.utc)

    with time_machine.travel(later, tick=False):
        signatures.publish(app, task.body)

    (message,) = received(app)
    assert datetime.fromisoformat(message.headers["expires"]) == later + timedelta(seconds=60)


CHANGES = {
    "arguments": lambda publish, a, k, o: publish((*a, 9), k | {"tenant": tenant.get()}, **o),
    "options": lambda publish, a, k, o: publish(a, k, **o | {"priority": 7, "time_limit": 5}),
    "shadow": lambda publish, a, k, o: publish(a, k, **o | {"shadow": tenant.get()}),
    "ignore_result": lambda publish, a, k, o: publish(a, k, **o | {"ignore_result": True}),
    "a second task": lambda publish, a, k, o: [publish(a, k, **o), publish([tenant.get()])][0],
}


@pytest.mark.parametrize("shape", ["task", "chain with headers", "chord"])
@pytest.mark.parametrize("change", CHANGES)
def test_all_that_a_base_class_changes_is_kept(change, shape):
    app = make_app(base=base_that(CHANGES[change]))

    ours, theirs = (comparable(way(SHAPES[shape](app.signature))) for way in (enqueued, delayed))

    assert sorted(ours, key=repr) == sorted(theirs, key=repr)


def test_all_that_a_receiver_changes_is_kept(connect):
    def receiver(body, headers, properties, **_):
        body[1]["tenant"], headers["argsrepr"], properties["priority"] = tenant.get(), "hidden", 7

    app = make_app()
    connect(signals.before_task_publish, receiver)

    (ours,) = enqueued(app.signature("a", ("secret",)) | app.signature("b"))

    assert ours.decode()[1] == {"tenant": "acme"}
    assert (ours.headers["argsrepr"], ours.properties["priority"]) == ("hidden", 7)
    assert "headers" not in ours.decode()[2]["chain"][0]["options"]


def test_the_queue_that_a_base_class_chooses_wins_over_the_chains():
    queue = uuid.uuid4().hex
    app = make_app(base=base_that(lambda publish, a, k, o: publish(a, k, **o | {"queue": queue})))

    (message,) = enqueued((app.signature("a") | app.signature("b")).set(queue="other"), queue)

    assert message.headers["task"] == "a"


def test_a_base_class_may_choose_the_id_and_a_countdown():
    chosen = {"task_id": "mine", "countdown": 30}
    app = make_app(base=base_that(lambda publish, a, k, o: publish(a, k, **o | chosen)))

    task = stored(app.signature("a"))
    signatures.publish(app, task.body)

    assert (task.id, task.due) == ("mine", timedelta(seconds=30))
    assert [(each.headers["id"], each.headers["eta"]) for each in received(app)] == [("mine", None)]


def test_a_base_class_may_supply_an_argument_and_others_are_still_checked():
    app = make_app(base=base_that(CHANGES["arguments"]))

    @app.task(shared=False)
    def report(number, tenant): ...

    assert enqueued(report.s())[0].decode()[:2] == [[9], {"tenant": "acme"}]
    with pytest.raises(InvalidArgument, match="report cannot take these arguments"):
        stored(report.s(colour=1))


def test_a_task_of_another_app_is_captured_by_its_own_base_class():
    ours, theirs = make_app(), make_app(base=Stamping)

    signatures.publish(ours, stored(theirs.signature("a"), ours).body)

    assert [each.headers["tenant"] for each in received(ours)] == ["acme"]


def test_a_task_that_is_known_only_by_name_meets_the_apps_hooks():
    app = make_app(StampingApp)

    assert [each.headers["tenant"] for each in enqueued(app.signature("elsewhere"))] == ["acme"]


def test_a_signature_that_an_earlier_release_stored_meets_its_hooks_in_the_worker(app):
    with as_tenant("the worker's"):
        signatures.publish(app, json.dumps(app.signature("a", task_id="1")).encode())

    assert [each.headers["tenant"] for each in received(app)] == ["the worker's"]


def test_a_group_goes_on_without_a_task_that_is_not_published():
    s = make_app(base=Dropping).signature

    messages = enqueued(group(s("a", ("again",)) | s("c"), s("b")))

    assert [each.headers["task"] for each in messages] == ["b"]


def test_a_chord_that_would_wait_for_ever_is_refused():
    s = make_app(base=Dropping).signature

    with pytest.raises(InvalidArgument, match="a published nothing, so the tasks that wait"):
        stored(chord([s("a", ("again",)), s("b")], s("c")))
    with pytest.raises(NothingPublished):
        stored(s("a", ("again",)) | s("c"))
