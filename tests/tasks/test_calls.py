import pytest
from celery import chain

from tests.tasks.app import Abort, Complete

WORKERS = ["saga", "no database", "stranger"]


@pytest.mark.parametrize("worker", WORKERS)
def test_a_result_comes_back_with_no_result_backend(shop, job, worker):
    task = job.work("book", result={"seat": "12A"}).set(queue=shop.queues[worker])
    job.call(task, on_success="succeeded", headers={"tenant": "acme"})

    assert job.wait_for("results") == [{"seat": "12A"}]
    run = job.wait_for_run("book")
    assert (run["worker"], run["tenant"]) == (shop.worker_named[worker].name, "acme")
    assert job.state().tenants == ["acme"]


@pytest.mark.parametrize("worker", WORKERS)
def test_a_failure_comes_back_with_what_its_worker_can_tell(shop, job, worker):
    task = job.work("book", fails_until="never").set(queue=shop.queues[worker])
    job.call(task, on_failure="failed")

    (failure,) = job.wait_for("failures")
    assert (failure.task, failure.task_id) == ("work", job.wait_for_run("book")["id"])
    assert ("worker's log" if worker == "stranger" else "is sold out") in failure.error
    assert not failure.timed_out


def test_a_chain_reports_its_last_result_or_its_first_failure(shop, job):
    add = shop.app.tasks["add"]
    job.call(chain(add.s(1, 2), add.s(10).set(queue=shop.queues["stranger"])), on_success="counted")
    assert job.wait_for("results") == [13]

    job.call(job.work("first", fails_until="never") | job.work("second"), on_failure="failed")
    assert "first is sold out" in job.wait_for("failures")[0].error
    assert job.ran() == ["first"]


def test_the_tasks_own_callbacks_still_run(job):
    task = job.work("book", result=7)
    task.link(job.work("callback"))
    job.call(task, on_success="counted")

    assert job.wait_for("results") == [7]
    assert job.wait_for_run("callback")["given"] == [7]


def test_a_result_of_the_wrong_type_is_parked_and_can_be_corrected(job):
    job.call(job.work("count", result="many"), on_success="counted")

    entry = job.wait_for_parked()
    assert "Job.counted cannot take what work gave" in entry.error
    assert "result: Input should be a valid integer" in entry.error
    assert job.state().results == []

    job.sagas.failed.retry(entry.id, body=entry.body.replace(b'"many"', b"3"))
    assert job.wait_for("results") == [3]
    assert job.ran() == ["count"]


def test_a_result_over_the_size_limit_is_parked(job):
    job.call(job.work("dump", result="x", repeat=30_000), on_success="succeeded")
    assert "sagas_max_bytes" in job.wait_for_parked().error


def test_a_result_that_cannot_be_sent_or_stored_is_a_failure(shop, job):
    job.call(shop.app.signature("returns_object"), on_failure="failed")
    assert "not JSON serializable" in job.wait_for("failures")[0].error

    job.call(job.work("dump", result="x", repeat=5_000_000), on_failure="failed")
    assert "its result cannot be stored" in job.wait_for("failures", 2)[1].error


def test_a_task_that_cannot_be_published_is_a_failure(job):
    job.call(job.work("book").set(serializer="morse"), on_failure="failed")

    (failure,) = job.wait_for("failures")
    assert "could not be published" in failure.error
    assert "morse" in failure.error


def test_an_unhandled_failure_is_parked_and_retrying_runs_the_task_again(job):
    job.call(job.work("book", result=1, fails_until="fixed"), on_success="counted")
    entry = job.wait_for_parked()
    assert "is sold out" in entry.error

    job.open("fixed")
    job.sagas.failed.retry(entry.id)

    assert job.wait_for("results") == [1]
    assert (job.ran(), job.parked()) == (["book", "book"], [])


def test_silence_becomes_a_failure(shop, job):
    job.call(job.work("book", waits_for="late"), on_failure="failed", timeout=0.2)

    (failure,) = job.wait_for("failures")
    assert (failure.timed_out, failure.task) == (True, "work")
    job.open("late")


def test_an_outcome_in_time_removes_the_deadline(shop, job):
    job.call(job.work("book", result=1), on_success="counted", timeout=3600)
    job.wait_for("results")
    assert shop.sql("select 1 from celery_sagas_messages m where m.key = :key", key=job.key) == []


def test_a_parked_silence_goes_when_the_task_succeeds_after_all(job):
    job.call(job.work("book", result=1, waits_for="slow"), on_success="counted", timeout=0.2)
    assert "no outcome within 0.2 s" in job.wait_for_parked().error

    job.open("slow")

    assert job.wait_for("results") == [1]
    assert job.parked() == []


def book(job, *names, **undo_options):
    for count, name in enumerate(names, 1):
        undo = job.work(f"undo {name}", **undo_options.get(name, {}))
        job.call(job.work(name, result=f"{name}-1"), undo=undo, on_success="succeeded")
        job.wait_for("results", count)


def test_undos_run_one_at_a_time_newest_first_each_with_its_result(job):
    book(job, "flight", "hotel", "car", hotel={"waits_for": "slow"})
    job.call(job.work("ticket", fails_until="never"), undo=job.work("undo"), on_failure="give_up")

    job.wait_for_run("undo hotel")
    job.wait_for_status("aborting")
    assert job.ran()[4:] == ["undo car", "undo hotel"]
    job.open("slow")

    job.wait_for_run("announced")
    assert job.ran()[4:] == ["undo car", "undo hotel", "undo flight", "announced"]
    assert job.wait_for_run("undo flight")["given"] == ["flight-1"]
    assert job.state() is None


@pytest.mark.parametrize("decision", ["retry", "discard"])
def test_a_failed_undo_is_parked_and_the_rest_resume_after_it(job, decision):
    book(job, "flight", "hotel", hotel={"fails_until": "fixed"})
    job.sagas.send(Abort(job=job.key))

    entry = job.wait_for_parked()
    assert "undo hotel is sold out" in entry.error
    assert job.ran()[2:] == ["undo hotel"]

    job.open("fixed")
    getattr(job.sagas.failed, decision)(entry.id)

    job.wait_for_run("announced")
    again = ["undo hotel"] if decision == "retry" else []
    assert job.ran()[3:] == [*again, "undo flight", "announced"]
    assert job.parked() == []


def test_a_silent_undo_is_parked_until_it_answers(job):
    undo = job.work("undo", waits_for="slow")
    job.call(job.work("book", result=1), undo=undo, on_success="counted", timeout=1)
    job.wait_for("results")
    job.sagas.send(Abort(job=job.key))
    assert "The undo work failed" in job.wait_for_parked().error

    job.open("slow")

    job.wait_for_run("announced")
    assert job.parked() == []


def test_a_task_that_succeeds_after_its_timeout_and_the_abort_is_undone(job):
    task = job.work("book", result="late-1", waits_for="slow")
    job.call(task, undo=job.work("undo"), on_failure="failed", timeout=0.2, if_unknown="ignore")
    job.wait_for_run("book")
    job.wait_for("failures")
    job.sagas.send(Abort(job=job.key))
    job.wait_for_run("announced")

    job.open("slow")

    assert job.wait_for_run("undo")["given"] == ["late-1"]


def test_an_abort_goes_on_when_the_call_that_it_waits_for_fails(job):
    book(job, "flight")
    job.call(job.work("hotel", waits_for="slow", fails_until="never"), undo=job.work("undo hotel"))
    job.wait_for_run("hotel")
    job.sagas.send(Abort(job=job.key))
    job.wait_for_status("aborting")

    job.open("slow")

    job.wait_for_run("announced")
    assert (job.ran()[2:], job.parked()) == (["undo flight", "announced"], [])


def test_an_old_instances_result_does_not_reach_a_new_one(shop, job):
    task = job.work("old", result=1, waits_for="slow").set(queue=shop.queues["stranger"])
    job.call(task, on_success="counted", undo=job.work("undo"))
    job.wait_for_run("old")
    job.sagas.send(Complete(job=job.key))
    job.wait_for_status("completed")
    job.call(job.work("new", result=2).set(queue=shop.queues["stranger"]), on_success="counted")
    job.wait_for_status("live")

    job.open("slow")

    job.wait_for("results")
    shop.wait_until(lambda: not shop.sql("select 1 from celery_sagas_messages where error is null"))
    assert (job.state().results, job.ran()) == ([2], ["old", "new"])


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"on_success": "suceeded"}, 'Did you mean "succeeded"'),
        ({"on_failure": "counted"}, "must take TaskFailed"),
        ({"timeout": 0}, "more than zero"),
        ({"undo": "cancel"}, "A Celery signature is needed"),
    ],
)
def test_a_bad_call_fails_its_handler_and_runs_nothing(shop, job, options, words):
    job.call(job.work("book"), **options)

    shop.wait_until(lambda: any(words in entry.error for entry in shop.sagas.failed.list()))
    assert (job.state(), job.ran()) == (None, [])
