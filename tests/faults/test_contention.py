"""Many processes at one saga. No retries are configured, so one that was spent parks a message."""

from chaos.app import Account, Enquiry
from tests.faults.app import Act, Actor
from tests.faults.lab import on_each_database


def start_eight_processes(lab):
    workers = [lab.worker("--concurrency=4"), lab.worker("--concurrency=4")]

    def both_at_work():
        lab.send(*lab.deposits(2))
        return lab.ledger.workers_since(0) == {worker.pid for worker in workers}

    lab.wait_until(both_at_work)


@on_each_database
def test_eight_processes_that_start_one_key_end_on_one_instance(new_lab):
    lab = new_lab(sagas_batch_size=1)
    start_eight_processes(lab)

    for key in "ABC":
        lab.send(*(Act(item=f"{key}{n}", saga=key, does="nothing") for n in range(20)))

    lab.settle()
    assert [lab.sagas.state(Actor, key).steps for key in "ABC"] == [20] * 3


@on_each_database
def test_a_thousand_messages_and_their_timeouts_at_one_saga_add_up(lab):
    start_eight_processes(lab)

    for group in range(10):
        enquiries = (Enquiry(item=f"{group}-{n}", saga="hot") for n in range(95))
        lab.send(*enquiries, *lab.deposits(5, saga="hot"), *lab.deposits(5))

    lab.settle()
    assert lab.sagas.state(Account, "hot").steps == 1000 + 50
