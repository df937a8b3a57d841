from datetime import timedelta

import pytest
from celery import chain, signature

from celery_sagas.console import create_console


def test_a_schedules_history_says_who_moved_it(shop):
    shop.sagas.schedule(signature("report"), cron="@yearly", key="yearly")
    shop.run("schedules", "reschedule", "yearly", "--by", "1d")
    client = create_console(shop.sagas, auth=False).test_client()

    requested, moved = shop.json("schedules", "history", "yearly")
    assert (requested["event"], moved["event"]) == ("requested", "rescheduled")
    assert moved["actor"] in shop.run("schedules", "history", "yearly").stdout
    assert f"by {moved['actor']}" in client.get("/schedules/yearly").text
    items = client.get("/api/schedules/yearly/history").json["items"]
    assert [each["actor"] for each in items] == [None, moved["actor"]]


@pytest.mark.every_database
def test_the_command_line_and_the_api_make_each_change_and_sign_it(shop):
    shop.sagas.schedule(signature("report"), cron="@yearly", key="yearly")
    client = create_console(shop.sagas, auth=False).test_client()
    said = {"run-now": "still happens", "skip": "will not run at", "pause": "until it is resumed"}

    for verb, words in (said | {"resume": "not made up"}).items():
        assert words in shop.run("schedules", verb, "yearly", "--reason", verb).stderr
    shop.run("schedules", "cancel", "yearly", "--expected-version", "1", code=1)
    for version, verb in enumerate([*said, "resume", "cancel"], 5):
        path = f"/api/schedules/yearly/{verb}"
        assert client.post(path, json={"expected_version": version - 1}).status_code == 409
        assert (
            client.post(path, json={"expected_version": version, "reason": verb}).status_code < 300
        )

    changes = shop.json("schedules", "history")
    assert [each["reason"] for each in changes] == [*said, "resume"] * 2 + ["cancel"]
    assert client.get("/api/schedules/history").json["items"][0]["event"] == "cancelled"
    assert "/schedules/yearly" in client.get("/schedules?view=history").text
    assert client.get("/schedules?view=history&key=yearly").status_code == 422
    assert "See its history" in client.get("/schedules?key=yearly").text
    assert "ran once more" in client.get("/schedules/yearly").text


@pytest.mark.every_database
def test_settling_a_scheduled_task_as_a_call_is_in_its_history(shop):
    shop.sagas.schedule(signature("report"), delay=timedelta(days=1), key="once")
    [call] = shop.sagas.calls.list()
    shop.sagas.calls.resolve(call, actor="ana", reason="sent by hand")

    last = shop.sagas.schedules.history("once")[-1]
    assert (last.event, last.actor, last.reason) == ("cancelled", "ana", "sent by hand")
    assert shop.sagas.schedules.get("once") is None
    client = create_console(shop.sagas, auth=False).test_client()
    assert "sent by hand" in client.get("/schedules?view=history").text


def test_the_prompts_say_what_becomes_of_a_run_that_is_in_line(shop):
    shop.sagas.schedule(signature("report"), cron="@yearly", key="yearly", overlap="queue")
    assert "in line counts as this one" in shop.run("schedules", "run-now", "yearly").stderr
    assert "in line goes on" in shop.run("schedules", "pause", "yearly").stderr


@pytest.mark.every_database
def test_a_debounced_task_is_triggered_by_its_id(shop):
    id = shop.sagas.enqueue(signature("report"), unique="once", debounce=3600)
    assert "named by its id" in shop.run("schedules", "trigger", "once", code=1).stderr
    shop.run("schedules", "trigger", id)


@pytest.mark.every_database
def test_a_late_rule_fails_the_status_and_a_paused_one_does_not(shop):
    shop.sagas.schedule(signature("report"), cron="@yearly", key="yearly")
    shop.sagas.schedules.reschedule("yearly", delay=-timedelta(hours=3))
    client = create_console(shop.sagas, auth=False).test_client()

    assert "oldest scheduled task" in shop.run("status", code=1).stdout
    assert "oldest scheduled task" in client.get("/").text
    assert "overdue" in shop.run("schedules", "list").stdout

    shop.sagas.schedules.pause("yearly")
    assert shop.json("status")["paused_schedules"] == 1


def test_arguments_are_shown_as_text_and_secret_ones_are_not(shop):
    first = signature("export", ["<b>", "db://ann:secret@host"], {"n": 7})
    second = signature("upload", ["secret"], argsrepr="hidden")
    shop.sagas.schedule(chain(first, second), delay=500, key="k")

    shown = "export('<b>', 'db://ann:***@host', n=7)\nupload(hidden)"
    assert shown in shop.run("schedules", "show", "k").stdout
    page = create_console(shop.sagas, auth=False).test_client().get("/schedules/k").text
    assert "&lt;b&gt;" in page and "secret" not in page
