from celery import signature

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
