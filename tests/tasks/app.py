"""A saga that makes whichever calls it is told to."""

from typing import Any

from kombu import Exchange, Queue

from celery_sagas import Message, Saga, TaskFailed, TaskSucceeded, handles, starts
from tests.tasks.work import Journal, add_tasks


class Call(Message):
    job: str
    task: dict[str, Any]
    options: dict[str, Any]


class Abort(Message):
    job: str


class Complete(Message):
    job: str


class Aborted(Message):
    job: str


class Job(Saga, key="job"):
    job: str
    results: list[Any] = []
    failures: list[TaskFailed] = []
    tenants: list[str | None] = []

    @starts
    def call(self, message: Call, ctx):
        ctx.call(message.task, **message.options)

    @handles
    def abort(self, message: Abort, ctx):
        ctx.abort(then=Aborted(job=self.job))

    @handles
    def complete(self, message: Complete, ctx):
        ctx.complete()

    def succeeded(self, outcome: TaskSucceeded[Any], ctx):
        self.results.append(outcome.result)
        self.tenants.append(ctx.headers.get("tenant"))

    def counted(self, outcome: TaskSucceeded[int], ctx):
        self.results.append(outcome.result)

    def failed(self, outcome: TaskFailed, ctx):
        self.failures.append(outcome)

    def give_up(self, outcome: TaskFailed, ctx):
        ctx.abort(then=Aborted(job=self.job))


def register(sagas, app):
    add_tasks(app)
    sagas.register(Job)
    if app.conf.get("endpoint_is_quorum"):
        endpoint, tasks = app.conf.sagas_endpoint, app.conf.task_default_queue
        quorum = {"x-queue-type": "quorum"}
        app.conf.task_queues = [
            Queue(endpoint, Exchange(endpoint), endpoint, queue_arguments=quorum),
            Queue(tasks, Exchange(tasks), tasks),
        ]

    @sagas.handler
    def announce(message: Aborted, ctx):
        Journal(app.conf.journal).add(f"{message.job}:announced")
