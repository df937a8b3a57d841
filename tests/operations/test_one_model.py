"""Python, the command line and the API show the same things, found by the same filters."""

import dataclasses

import pytest
from celery import signature

from celery_sagas import (
    CallFilter,
    FailedFilter,
    InstanceFilter,
    InvalidArgument,
    ScheduleFilter,
    TimeoutFilter,
    cli,
)
from celery_sagas.console import create_console
from tests.operations.desk import DAY, DUE
from tests.operations.orders import Do, Order, Placed

# The attribute of Sagas, the filter, the command and the route.
NOUNS = [
    ("timeouts", TimeoutFilter, ("timeouts", "list"), "/api/timeouts"),
    ("failed", FailedFilter, ("failed", "list"), "/api/failed"),
    ("schedules", ScheduleFilter, ("schedules", "list"), "/api/schedules"),
    ("calls", CallFilter, ("calls", "list"), "/api/calls"),
    ("instances", InstanceFilter, ("list",), "/api/sagas"),
]
# Where JSON does not have Python's name: its own, or none.
IN_JSON = {"failed": {"seq": "entry"}, "instances": {"saga_type": "type", "state": None}}


@pytest.fixture
def client(shop):
    for id in "ab":
        shop.sagas.schedule(signature("report"), at=DUE, key=id)
        shop.handle(Placed(id=id), *(Do(id=id, what=what) for what in ("remind", "charge", "fail")))
    return create_console(shop.sagas, auth=False).test_client()


@pytest.mark.every_database
def test_each_list_has_the_same_items_fields_and_filters_everywhere(shop, client):
    document = client.get("/api/openapi.json").json
    for noun, model, words, path in NOUNS:
        [item] = getattr(shop.sagas, noun).page(model(key="b")).items
        [printed] = shop.json(*words, "--key", "b")
        [served] = client.get(f"{path}?key=b").json["items"]
        assert (item.key, printed["id"], served["id"]) == ("b", item.id, item.id)

        names = (IN_JSON.get(noun, {}).get(e.name, e.name) for e in dataclasses.fields(item))
        described = document["components"]["schemas"][type(item).__name__]
        assert [*filter(None, names)] == [*printed] == [*served] == described["required"]

        command = cli.sagas
        for word in words:
            command = command.get_command(None, word)
        parameters = {each["name"] for each in document["paths"][path]["get"]["parameters"]}
        assert parameters == {*model.model_fields, "limit", "after"}
        assert {each.name for each in command.params} > set(model.model_fields)


@pytest.mark.every_database
def test_a_program_names_things_exactly_and_a_person_need_not(shop, client):
    for listing, typed in (
        (shop.sagas.timeouts, shop.ops.timeouts),
        (shop.sagas.failed, shop.ops.failed),
        (shop.sagas.instances, shop.ops.sagas),
    ):
        model = next(
            each[1] for each in NOUNS if type(getattr(shop.sagas, each[0])) is type(listing)
        )
        assert listing.count(model(saga=Order, key="a")) == 1
        for loose in (model(saga="order", key="a"), model(key=" a ")):
            assert (listing.count(loose), typed.count(loose)) == (0, 1)


@pytest.mark.every_database
def test_a_saga_is_found_by_its_own_status_and_by_its_group(shop):
    shop.handle(*(Placed(id=key) for key in ("live", "paused", "aborted", "terminated")))
    for action, key in (("pause", "paused"), ("abort", "aborted"), ("terminate", "terminated")):
        shop.run(action, "Order", key)
    shop.handle(Do(id="pending", what="nothing"))

    groups = {"unfinished": ["live", "paused"], "ended": ["aborted", "terminated"], "completed": []}
    for status in ("live", "paused", "aborted", "terminated", "pending", *groups):
        expected = [(key, key) for key in groups.get(status, [status])]
        assert [(e.key, e.status) for e in shop.sagas.instances.list(status=status)] == expected
        assert [(e["key"], e["status"]) for e in shop.json("list", "--status", status)] == expected
    assert "pending" not in [each.key for each in shop.sagas.instances.list()]


def test_only_python_gives_a_failed_messages_secret_headers(shop, client):
    shop.sagas.send(Do(id="a", what="fail"), headers={"Authorization": "Bearer abc", "to": "bo"})
    shop.work()

    entry = shop.sagas.failed.page(FailedFilter()).items[0]
    assert entry.headers["Authorization"] == "Bearer abc"
    shown = [shop.json("failed", "show", entry.id), client.get(f"/api/failed/{entry.id}").json]
    shown += [shop.json("failed", "list")[0], shop.json("show", "Order", "a")["messages"][-1]]
    assert {(e["headers"]["Authorization"], e["headers"]["to"]) for e in shown} == {("***", "bo")}


def test_a_program_moves_by_a_distance_and_gives_a_payload_as_json(desk):
    timeout = desk.issue()
    moved = desk.sagas.timeouts.reschedule(timeout, by=DAY, message='{"note": "kind"}')
    assert (moved.due_at, moved.message.note) == (DUE + DAY, "kind")
    desk.sagas.schedule(signature("report"), at=DUE, key="report")
    assert desk.sagas.schedules.reschedule("report", by=-DAY).due_at == DUE - DAY
    with pytest.raises(InvalidArgument, match="either"):
        desk.sagas.schedules.reschedule("report", at=DUE, by=DAY)


@pytest.mark.parametrize("noun", ["timeouts", "sagas", "failed"])
def test_a_bulk_filter_of_the_wrong_shape_is_refused(shop, client, noun):
    action = {"timeouts": "cancel", "sagas": "terminate", "failed": "discard"}[noun]
    time = {"timeouts": "due_before", "sagas": "where", "failed": "failed_before"}[noun]
    for name in ("saga", "key", time):
        for value in (0, False, [], {}, ["a"], 1.5):
            body = {"action": action, "as_of": shop.ops.now().isoformat(), name: value}
            answer = client.post(f"/api/{noun}/bulk", json=body)
            assert answer.status_code == 422, (name, value, answer.json)
