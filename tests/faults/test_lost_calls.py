"""Called tasks that a worker had received, but not started, when the broker lost them."""

from dataclasses import replace

from celery import shared_task, signals

from celery_sagas.testing.waiting import wait_until
from chaos import app as bank
from chaos import shop


@shared_task(name="faults.block")
def block():
    bank.RIG.traps.set("blocked")
    wait_until(lambda: bank.RIG.traps.is_set("release"), timeout=300)


def keep_requests():
    # A dropped request can stay in memory long after its connection has gone.
    kept = []
    signals.task_received.connect(lambda request, **_: kept.append(request), weak=False)


def test_a_call_that_a_worker_dropped_with_its_connection_is_published_again(new_lab):
    lab = new_lab(sagas_call_lease=1)
    lab.rig = replace(lab.rig, builder="chaos.shop:build")
    tasks, sagas = f"{lab.endpoint}.tasks", lab.rig.build()
    lab.worker("--concurrency=1", f"--exclude-queues={tasks}")
    lab.worker("--concurrency=1", f"--queues={tasks}", patch=f"{__name__}:keep_requests")
    sagas.app.send_task("faults.block")
    lab.wait_until(lambda: lab.traps.is_set("blocked"))
    sagas.send(shop.Placed(saga="order", tenant="a", is_declined=False, regret=None))
    sagas.close()
    lab.wait_until(lambda: lab.sql("SELECT id FROM celery_sagas_tasks WHERE worker IS NOT NULL"))

    lab.broker.wipe()
    lab.broker.start()
    lab.traps.set("release")

    lab.wait_until(lambda: lab.items("ended"))
