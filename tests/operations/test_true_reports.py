"""What the console, the API and the commands say is what happened, and things can be found."""

import html
import re
from datetime import timedelta
from decimal import Decimal

import pytest

from celery_sagas import InvalidArgument
from celery_sagas.api.workflow import record_in
from celery_sagas.calls.calling import SagaCalls
from celery_sagas.calls.models import CallFilter
from celery_sagas.calls.operations import CallChange
from celery_sagas.console import create_console
from celery_sagas.engine import reports
from celery_sagas.engine.rows import Address
from celery_sagas.failed.models import FailedFilter
from celery_sagas.operations.times import parse_time
from celery_sagas.tasks.statements import TaskRows
from tests.console.helpers import submit
from tests.operations import payments
from tests.operations.desk import DUE, open_desk
from tests.operations.orders import Do, Placed, Settled
from tests.operations.payments import Account, Bought, Credited, Napped, Opened, Ordered

pytestmark = pytest.mark.every_database

# For the tests whose SQL others cover.
on_sqlite = pytest.mark.parametrize("shared_database", ["sqlite"], indirect=True)
LONG = "12345678901234567.89"


@pytest.fixture
def bank(shared_database):
    with open_desk(shared_database, payments.__name__, **payments.SETTINGS) as desk:
        yield desk


@pytest.fixture
def client(bank):
    return console(bank)


def console(desk):
    return create_console(desk.sagas, auth=False).test_client()


def said(client, address):
    page = client.get(address, follow_redirects=True).text
    return " ".join(html.unescape(re.sub("<[^>]+>", " ", page)).split())


def previewed(client, address):
    """Return the hidden fields of a bulk change's confirmation."""
    form = client.get(address).text.partition('id="confirm"')[2].partition("</form>")[0]
    found = re.findall('type="hidden" name="([^"]+)" value="([^"]*)"', form)
    return {name: html.unescape(value) for name, value in found}


def confirm(client, path, form):
    """Make a previewed change, and return the address of its result."""
    address = submit(client, path, **form).location.partition("?")[0]
    submit(client, address)
    return address


def buy(bank, key="1"):
    bank.handle(Bought(id=key))
    return bank.sagas.calls.list(key=key)[0].id


def fields_of(bank, key):
    with bank.sagas._parts.runtime.connect() as store:
        return record_in(store.sagas.read([Address("buying", key)])[0].state).flow_fields


def statuses(bank):
    return {each.key: each.status for each in bank.sagas.instances.list()}


# Calls


@pytest.mark.parametrize("is_paused", [False, True])
def test_only_a_calls_first_outcome_is_accepted(bank, client, is_paused):
    id = buy(bank)
    bank.sagas.calls.resolve(id, result=5)
    if is_paused:
        bank.sagas.instances.pause("buying", "1"), bank.work()

    for action in ("resolve", "fail", "retry"):
        with pytest.raises(InvalidArgument, match="has succeeded already"):
            getattr(bank.sagas.calls, action)(id)
        assert client.post(f"/api/calls/{id}/{action}", json={}).status_code == 422
        assert "succeeded already" in submit(client, f"/calls/{id}", action=action).text
        assert "succeeded already" in bank.run("calls", action, id, code=2).stderr
    assert "Change this call" not in said(client, f"/calls/{id}")
    assert "succeeded its saga has yet to handle" in said(client, "/calls")
    bank.sagas.instances.resume("buying", "1"), bank.work()
    assert fields_of(bank, "1") == {"paid": "5"}


def test_a_call_whose_deadline_waits_for_its_paused_saga_cannot_be_resolved(bank):
    id = buy(bank)
    bank.sagas.instances.pause("buying", "1")
    bank.set_clock(bank.ops.now() + timedelta(hours=1)), bank.work()

    with pytest.raises(InvalidArgument, match="has failed already"):
        bank.sagas.calls.resolve(id, result=5)


@on_sqlite
def test_a_running_task_of_no_saga_is_settled_once(bank):
    id = bank.sagas.enqueue(bank.site.app.signature("mail"))
    with bank.sagas._parts.runtime.connect() as store:
        TaskRows(store.sql).update([id], state="running", held_until=DUE)
    bank.sagas.calls.fail(id)

    with pytest.raises(InvalidArgument, match="already resolved or failed"):
        bank.sagas.calls.resolve(id)


def test_a_call_that_plainly_failed_says_so_and_cannot_be_resolved_into_a_refund(bank, client):
    id = buy(bank)
    bank.sagas.calls.fail(id, error="Declined: no funds"), bank.work()

    [call] = bank.sagas.calls.list(status="failure_handled")
    assert (call.id, call.error) == (id, "Declined")
    assert bank.sagas.calls.list(status="given_up") == []
    page = said(client, f"/calls/{id}")
    assert "Error Declined" in page and "Change this call" not in page
    with pytest.raises(InvalidArgument, match="has failed, and its saga has gone on"):
        bank.sagas.calls.resolve(id, result=5)
    bank.work()
    assert bank.sagas.calls.list(task="refund") == []


@on_sqlite
def test_resolving_a_call_that_timed_out_warns_of_its_undo(bank, client):
    id = buy(bank)
    bank.set_clock(bank.ops.now() + timedelta(hours=1)), bank.work()

    assert "leads to its undo, refund" in said(client, f"/calls/{id}")
    in_bulk = bank.run("calls", "resolve", "--status", "given_up", "-y").stdout
    assert "charge for buying 1: Resolving it would run refund" in in_bulk
    assert "its undo, refund" in bank.run("calls", "resolve", id, "--result", "5").stderr
    bank.work()
    assert [each.status for each in bank.sagas.calls.list(task="refund")] == ["undoing"]


@on_sqlite
def test_a_result_that_the_saga_could_not_take_is_refused(bank, client, shop):
    id = buy(bank)
    shop.handle(Placed(id="7"), Do(id="7", what="charge"))

    answer = submit(client, f"/calls/{id}", action="resolve", result='"lots"')
    assert (answer.status_code, "needs another result" in answer.text) == (422, True)
    with pytest.raises(InvalidArgument, match="valid integer"):
        shop.sagas.calls.resolve(shop.sagas.calls.list()[0], result="lots")
    bank.work(), shop.work()
    assert bank.sagas.failed.list() == shop.sagas.failed.list() == []
    assert bank.sagas.calls.get(id).outcome is None


def return_nonsense(bank, key):
    """Make the task report a result of the wrong type, which fails its workflow."""
    id = buy(bank, key)

    def report(draft, store):
        [call] = store.calls.find(id)
        draft.lock([address := Address("buying", key)])
        draft.add(reports.given_result(SagaCalls(draft, address).address_of(call), "lots", None))

    bank.sagas._parts.runtime.commit(report), bank.work()
    return id


@on_sqlite
def test_a_tasks_own_wrong_result_is_mended_in_one_place(bank, client):
    id = return_nonsense(bank, "1")

    page = said(client, f"/calls/{id}")
    assert "The task succeeded" in page and "Change this call" not in page
    refusal = bank.run("failed", "discard", id, code=2).stderr
    assert "corrected body" in refusal and "resolve" not in refusal
    body = bank.sagas.failed.get(id).body.replace(b'"lots"', b"5")
    bank.sagas.failed.retry(id, body=body), bank.work()
    assert statuses(bank) == {"1": "live"}


@on_sqlite
def test_a_call_shows_its_queue_and_its_arguments_without_passwords(bank, client):
    id = buy(bank, "A-7")

    for text in (said(client, f"/calls/{id}"), bank.run("calls", "show", id).stdout):
        assert re.search(r"Queue:? +money", text)
        assert '"A-7"' in text and "app:***@db" in text and "hunter2" not in text
    assert client.get(f"/api/calls/{id}").json["arguments"]["args"] == ["A-7"]


@on_sqlite
def test_failing_a_failed_workflows_call_is_refused_and_keeps_its_error(bank, client):
    bank.handle(Ordered(id="1"))
    [call] = bank.sagas.calls.list()
    bank.sagas.calls.fail(call, error="Declined"), bank.work()

    with pytest.raises(InvalidArgument, match="has failed already"):
        bank.sagas.calls.fail(call)
    assert "never runs, even a scheduled one" in said(client, "/calls/bulk?action=fail")
    result = confirm(client, "/calls/bulk", previewed(client, "/calls/bulk?action=fail"))
    assert "has failed already" in said(client, result)
    bank.work()
    assert (statuses(bank), bank.sagas.calls.get(call).error) == ({"1": "failed"}, "Declined")


def test_calls_are_changed_in_bulk(bank, client):
    ids = [buy(bank, key) for key in "1234"]
    assert "/calls/bulk?task=charge" in client.get("/calls?task=charge").text
    form = previewed(client, "/calls/bulk?action=resolve&task=charge&result=5")
    bank.sagas.calls.fail(ids[0])
    late = buy(bank, "5")

    result = said(client, confirm(client, "/calls/bulk", form))

    assert "Changed 3 of 4 calls" in result and "charge for buying 1 Something else" in result
    bank.work()
    assert [each.id for each in bank.sagas.calls.list(status="succeeded")] == ids[1:]
    assert "Retried 1 call." in bank.run("calls", "retry", "--task", "charge", "-y").stdout
    assert "needs another result" in bank.run("calls", "resolve", "--all", "-y").stdout
    change = {"action": "fail", "error": "Bank: closed"}
    as_of = client.post("/api/calls/bulk/preview", json=change).json["as_of"]
    assert client.post("/api/calls/bulk", json=change | {"as_of": as_of}).json["changed"] == 1
    assert bank.sagas.calls.get(late).error == "Bank: closed"


@on_sqlite
def test_a_bulk_change_leaves_a_call_that_has_started_since(bank):
    buy(bank)
    order = bank.ops.calls.order(CallFilter(), CallChange("fail"), bank.ops.now())
    row = bank.ops.bulk.start(order)
    bank.start_task("1")

    assert bank.ops.bulk.work(row.id, 60).skipped == 1
    assert bank.sagas.calls.list()[0].outcome is None


# Timeouts


@on_sqlite
def test_cancelling_a_sleep_warns_first_and_offers_to_trigger_it(bank, client):
    bank.handle(Napped(id="1"), Napped(id="2"), Napped(id="3"))
    first, second, third = (bank.sagas.timeouts.list(key=key)[0].id for key in "123")

    warning = submit(client, f"/timeouts/{first}", action="cancel")
    assert (warning.status_code, "Trigger it instead" in warning.text) == (409, True)
    assert "sleeps on 3 of them" in said(client, "/timeouts/bulk?action=cancel")
    assert "SleepCancelled" in bank.run("timeouts", "cancel", "--all", "--dry-run").stdout
    assert client.post("/api/timeouts/bulk/preview", json={"action": "cancel"}).json["sleeps"] == 3

    submit(client, f"/timeouts/{first}", action="trigger", warned="sleep")
    done = client.get(
        submit(client, f"/timeouts/{second}", action="cancel", warned="sleep").location
    )
    assert "fails unless" in done.text and "notice good" not in done.text
    assert "SleepCancelled" in bank.run("timeouts", "cancel", third).stderr
    bank.work()
    assert statuses(bank) == {"1": "completed", "2": "failed", "3": "failed"}


@on_sqlite
def test_cancelling_in_bulk_says_how_many_series_would_end(shop):
    shop.handle(Placed(id="7"), Do(id="7", what="remind"))

    assert "1 of them repeats" in said(console(shop), "/timeouts/bulk?action=cancel")
    assert "1 of them repeats" in shop.run("timeouts", "cancel", "--all", "--dry-run").stdout


@on_sqlite
def test_triggering_a_repeating_timeout_says_that_an_occurrence_is_used_up(shop):
    shop.handle(Placed(id="7"), Do(id="7", what="remind"))
    [timeout] = [each for each in shop.sagas.timeouts.list() if each.cron]

    for address in (f"/timeouts/{timeout.id}", "/timeouts/bulk?action=trigger"):
        assert "uses up its next occurrence" in console(shop).get(address).text


@on_sqlite
def test_a_page_with_no_filters_refuses_one(client):
    for address in ("/limits?", "/workflows?", "/schedules?view=history&"):
        assert client.get(address).status_code == 200
        assert "key: no such parameter" in said(client, address + "key=1")


def test_triggering_a_paused_sagas_timeout_says_that_it_is_paused(bank, client):
    bank.handle(Opened(id="1")), bank.sagas.instances.pause(Account, "1")
    [timeout] = bank.sagas.timeouts.list()

    assert "1 of them is paused" in said(client, "/timeouts/bulk?action=trigger")
    page = client.get(submit(client, f"/timeouts/{timeout.id}", action="trigger").location).text
    assert "is paused or has failed" in page and "notice good" not in page
    assert "is paused" in bank.run("timeouts", "trigger", timeout.id).stdout
    assert client.post(f"/api/timeouts/{timeout.id}/trigger", json={}).json["paused"]
    bank.sagas.instances.resume(Account, "1")
    assert not bank.sagas.timeouts.trigger(timeout).paused


@on_sqlite
def test_timeouts_are_found_and_changed_by_name(bank, client):
    bank.handle(Opened(id="1"), Opened(id="2"))

    page = client.get("/timeouts?name=due-1").text
    assert 'name="name" value="due-1"' in page and "due-2" not in page
    confirm(client, "/timeouts/bulk", previewed(client, "/timeouts/bulk?action=cancel&name=due-1"))
    assert [len(bank.sagas.timeouts.list(name=f"due-{key}")) for key in "12"] == [0, 1]


@on_sqlite
def test_a_parameter_that_is_not_known_is_refused(client):
    lists = [
        "timeouts",
        "sagas",
        "calls",
        "failed",
        "schedules",
        "unreceived",
        "bulk",
        "timeouts/history",
    ]
    bulk = [f"{each}/bulk" for each in ("timeouts", "sagas", "calls", "failed")]
    for address in (*(f"/{each}?nmae=x" for each in lists + bulk), "/timeouts/history?name=x"):
        answer = client.get(address)
        assert (answer.status_code, "no such parameter" in answer.text) == (422, True), address
    answer = client.post("/api/timeouts/bulk/preview?name=x", json={"action": "cancel"})
    assert answer.status_code == 422


@on_sqlite
def test_a_link_with_a_date_selects_the_same_in_every_zone(desk):
    desk.issue("A-1", due=DUE.replace(hour=2))
    berlin, new_york = console(desk), console(desk)
    berlin.set_cookie("sagas_zone", "Europe/Berlin")
    new_york.set_cookie("sagas_zone", "America/New_York")

    link = berlin.get("/timeouts?due_after=2131-03-04").location

    assert link == "/timeouts?due_after=2131-03-04+Europe%2FBerlin"
    assert "A-1" in berlin.get(link).text and "A-1" in new_york.get(link).text
    assert "A-1" not in said(new_york, "/timeouts?due_after=2131-03-04")
    assert "Europe%2FBerlin" in berlin.get("/timeouts/chart").text
    assert "Berlin" in berlin.get("/failed?failed_before=tomorrow").location
    desk.run("timeouts", "cancel", "--due-after", "2131-03-04", "--tz", "Europe/Berlin", "-y")
    assert desk.ops.bulk.list().items[0].filters == {"due_after": "2131-03-04 Europe/Berlin"}


# Results and banners


@on_sqlite
def test_a_bulk_discard_says_which_entries_it_could_not_discard_and_why(bank, client):
    id = return_nonsense(bank, "A-1")

    address = confirm(client, "/failed/bulk", previewed(client, "/failed/bulk?action=discard"))

    [left] = client.get(f"/api{address}/left-alone").json["items"]
    assert "A-1" in left["name"] and "A-1" not in left["why"]
    for text in (said(client, address), bank.run("failed", "discard", "--all", "-y").stdout):
        assert f"{id} for buying A-1" in text and "would wait for ever" in text
        assert "omething else" not in text


def test_what_was_left_alone_is_named_page_by_page(bank, client):
    bank.handle(*(Opened(id=key) for key in "123"))
    form = previewed(client, "/timeouts/bulk?action=trigger")
    first, second, _ = (bank.sagas.timeouts.list(key=key)[0] for key in "123")
    bank.sagas.timeouts.cancel(first)
    address = submit(client, "/timeouts/bulk", **form).location.partition("?")[0]
    bank.sagas.timeouts.reschedule(second, by=60)
    submit(client, address)

    page = client.get(f"/api{address}/left-alone?limit=1").json
    rest = client.get(f"/api{address}/left-alone", query_string={"after": page["next"]}).json
    assert [each["id"] for each in page["items"] + rest["items"]] == [first.id, second.id]
    for text in (said(client, address), bank.run("bulk", "show", address[6:]).stdout):
        assert re.findall(r"Interest for Account (\d)", text) == ["1", "2"]


@on_sqlite
def test_a_banner_is_shown_once_and_only_to_whoever_made_the_change(bank, client):
    id = buy(bank)
    bank.handle(Opened(id="1"))
    timeout = bank.sagas.timeouts.list(saga=Account)[0]
    changes = (
        (f"/calls/{id}", "retry"),
        (f"/timeouts/{timeout.id}", "cancel"),
        (f"/sagas/{timeout.saga_id}", "pause"),
    )
    for path, action in changes:
        address = submit(client, path, action=action).location
        visitors = console(bank), client, client
        pages = [each.get(address, follow_redirects=True) for each in visitors]
        shown = [(each.status_code, "notice good" in each.text) for each in pages]
        assert shown == [(200, False), (200, True), (200, False)]


# Finding, and what is recorded


def test_a_lookup_search_finds_a_message_that_waits_under_the_value(shop):
    shop.handle(Settled(invoice="INV-1"), Settled(invoice="INV-2"))

    [found] = shop.json("list", "--where", "invoice=INV-1")
    assert (found["key"], found["lookup"]) == ("INV-1", "invoice")
    for query in ("where=invoice=INV-1", "key=invoice=INV-1", "key=INV-1"):
        assert "whose invoice is INV-1" in said(console(shop), f"/sagas?{query}")
    assert shop.json("list", "--where", "invoice=INV-1", "--status", "live") == []


@on_sqlite
def test_a_discards_reason_is_in_the_journal_and_its_selection_is_in_words(bank, client):
    bank.handle(Opened(id="1"), *[Credited(id="1", amount=-1)] * 5)
    ids = [each.id for each in bank.sagas.failed.list()]
    [kind] = bank.ops.failed.kinds(FailedFilter())

    bank.sagas.failed.discard(ids[0], reason="python")
    bank.run("failed", "discard", ids[1], "--reason", "command")
    client.post(f"/api/failed/{ids[2]}/discard", json={"reason": "api"})
    submit(client, f"/failed/{ids[3]}", action="discard", reason="page")
    form = previewed(client, f"/failed/bulk?action=discard&kind={kind.id}")
    address = confirm(client, "/failed/bulk", form | {"reason": "bulk"})

    reasons = [
        e.reason for e in bank.sagas.instances.journal(Account, "1") if e.event == "discarded"
    ]
    assert reasons == ["python", "command", "api", "page", "bulk"]
    for page in (said(client, address), said(client, "/bulk")):
        assert "a credit cannot be negative" in page and kind.id not in page
    assert f'href="/failed?kind={kind.id}"' in client.get(address).text


# What operators type


def post(client, path, text):
    answer = client.post(path, data=text, content_type="application/json")
    assert answer.status_code < 300, answer.text
    return answer.json if answer.data else None


def edit_in_bulk(client):
    change = f'"action": "edit", "saga": "Account", "fields": {{"amount": {LONG}}}'
    as_of = post(client, "/api/sagas/bulk/preview", f"{{{change}}}")["as_of"]
    post(client, "/api/sagas/bulk", f'{{{change}, "as_of": "{as_of}"}}')


@on_sqlite
def test_an_unquoted_decimal_keeps_every_digit(bank, client):
    bank.handle(Opened(id="1"))
    sagas, body, part = bank.sagas, f'{{"id": "1", "amount": {LONG}}}', f'{{"amount": {LONG}}}'
    [timeout] = sagas.timeouts.list()

    def failed():
        bank.handle(Credited(id="1", amount=-1))
        return sagas.failed.list()[0].id

    for way, change in enumerate(
        (
            lambda: submit(client, f"/sagas/{timeout.saga_id}", action="edit", state=body),
            lambda: post(client, f"/api/sagas/{timeout.saga_id}/edit", f'{{"fields": {part}}}'),
            lambda: post(client, f"/api/sagas/{timeout.saga_id}/edit", f'{{"state": {body}}}'),
            lambda: edit_in_bulk(client),
            lambda: bank.run("edit", "Account", "1", "--set", f"amount={LONG}"),
            lambda: bank.run("send", "Credited", body),
            lambda: sagas.instances.edit(Account, "1", state=body.encode()),
            lambda: sagas.failed.retry(failed(), body=body),
            lambda: post(client, f"/api/failed/{failed()}/retry", f'{{"body": {body}}}'),
            lambda: submit(client, f"/timeouts/{timeout.id}", action="trigger", payload=part),
        )
    ):
        sagas.instances.edit(Account, "1", state={"amount": 0})
        change(), bank.work()
        assert sagas.state(Account, "1").amount == Decimal(LONG), way

    bank.run("calls", "resolve", buy(bank), "--result", LONG), bank.work()
    assert fields_of(bank, "1") == {"paid": LONG}


@on_sqlite
def test_a_number_is_read_as_its_fields_type_and_never_rounded_unseen(bank):
    fields = f'"lines": [{{"price": 10.50}}], "rate": {LONG}, "count": 12345678901234567.0'
    bank.run("send", "Opened", f'{{"id": "1", {fields}, "extra": 0.50}}'), bank.work()

    opened = bank.sagas.state(Account, "1").opened
    assert (str(opened.lines[0].price), opened.rate) == ("10.50", float(LONG))
    assert (opened.count, opened.extra) == (12345678901234567, 0.5)
    for field, why in (("extra", "would be rounded"), ("count", "valid integer")):
        assert why in bank.run("send", "Opened", f'{{"id": "2", "{field}": {LONG}}}', code=2).stderr


def test_a_weekday_must_fit_its_date():
    assert parse_time("Tuesday, 4 March 2031 10:00Z").day == 4
    with pytest.raises(InvalidArgument, match="2031-03-04 is a Tuesday"):
        parse_time("Mon 2031-03-04 10:00Z")
