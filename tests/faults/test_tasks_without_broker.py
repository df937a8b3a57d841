"""The broker is down just as a followed task publishes its retry, replacement or successor."""

from celery import shared_task, signals

from chaos import app as bank
from chaos.ledger import Entry
from tests.faults.app import wait_for_release
from tests.faults.lab import on_each_broker

WAYS = "retries", "is replaced", "is replaced by a chain", "returns"


@shared_task(bind=True, name="faults.go_on")
def go_on(task, way):
    if task.request.retries:
        return arrive(way)
    bank.RIG.ledger.commit(Entry("began", way))
    wait_for_release()
    if way == "retries":
        raise task.retry(countdown=0)
    if way == "is replaced":
        return task.replace(arrive.s(way))
    if way == "is replaced by a chain":
        return task.replace(pass_on.s(way) | arrive.s())
    return way


@shared_task(name="faults.pass_on")
def pass_on(way):
    return way


@shared_task(name="faults.arrive")
def arrive(way):
    bank.RIG.ledger.commit(Entry("ran", way))


def note_ends():
    def note(task, args, **_):
        if task.name == go_on.name:
            bank.RIG.ledger.commit(Entry("left", args[0]))

    signals.task_postrun.connect(note, weak=False)


@on_each_broker
def test_what_a_task_could_not_publish_runs_later_and_the_task_does_not_run_again(new_lab):
    lab = new_lab(sagas_call_lease=3)
    for way in WAYS:
        lab.sagas.enqueue(go_on.s(way) | arrive.s() if way == "returns" else go_on.s(way))
        lab.ledger.commit(Entry("enqueued", way))
    lab.worker(f"--concurrency={len(WAYS)}", patch=f"{__name__}:note_ends")
    lab.wait_for("began", *WAYS)

    with lab.broker_link.down():
        lab.traps.set("release")
        lab.wait_for("left", *WAYS)
    assert lab.items("ran") == []

    lab.settle()
    assert sorted(lab.items("began")) == sorted(lab.items("ran")) == sorted(WAYS)
