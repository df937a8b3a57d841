"""RabbitMQ closes the channel of a consumer that holds a message too long, and Celery exits."""

import celery
import pytest
from kombu import Exchange, Queue

from chaos.servers import RabbitMQ
from tests.faults.app import Act

CONSUMER_TIMEOUT = 4
LONGER = CONSUMER_TIMEOUT + 2


@pytest.fixture
def broker(start_server):
    server = RabbitMQ(consumer_timeout=CONSUMER_TIMEOUT * 1000, channel_tick_interval=200)
    yield start_server(server)
    server.kill()


def queues_of_kind(kind):
    if celery.VERSION >= (5, 6):
        return {"task_create_missing_queue_type": kind}
    queues = [
        Queue(name, Exchange(name), name, queue_arguments={"x-queue-type": kind})
        for name in (kind, f"{kind}.SagaTimeouts", f"{kind}.tasks")
    ]
    return {"sagas_endpoint": kind, "task_queues": queues}


def test_long_waits_are_kept_in_the_database_on_classic_and_quorum_queues(new_lab, database):
    labs = {}
    for kind in "classic", "quorum":
        database.use_new_database()
        lab = labs[kind] = new_lab(
            **queues_of_kind(kind), sagas_retry_delays=[LONGER], sagas_eta_horizon=1
        )
        lab.traps.set("fail-retried")
        lab.send(
            Act(item="retried", saga="retried", does="fail_once"),
            Act(item="tomorrow", saga="tomorrow", does="send_mail_tomorrow"),
            Act(item="today", saga="today", does="send_mail"),
            *lab.deposits(3, term=LONGER),
            *lab.deposits(3, term=0.3),
        )
    workers = {kind: lab.worker() for kind, lab in labs.items()}

    for kind, lab in labs.items():
        verdict = lab.settle(unsent=1)
        assert (verdict.messages, verdict.timeouts, verdict.tasks) == (9, 6, 1)
        assert workers[kind].exit_code is None
        assert "PRECONDITION_FAILED" not in workers[kind].log.read_text()
        # Declaring a queue as a type that it does not have is an error.
        with lab.sagas.app.connection_for_write() as connection:
            for queue in lab.endpoint, f"{lab.endpoint}.SagaTimeouts":
                _, _, consumers = connection.default_channel.queue_declare(
                    queue, durable=True, auto_delete=False, arguments={"x-queue-type": kind}
                )
                assert consumers == 1
