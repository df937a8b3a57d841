"""Choosing what takes an input: a class saga, a workflow or a plain handler."""

from celery_sagas.api.workflow import WorkflowState
from celery_sagas.engine.decide import Attempt, Program
from celery_sagas.engine.route import Input, ReceivedByHandler
from celery_sagas.sagas.class_saga import ClassSagas
from celery_sagas.workflows.program import Workflows


class PlainHandlers:
    def refusal(self, attempt: Attempt, input: ReceivedByHandler) -> None:
        """They take every message."""

    def step(self, attempt: Attempt, input: ReceivedByHandler) -> None:
        attempt.call(input.receiver, input.message)


_CLASS_SAGAS, _PLAIN_HANDLERS, _WORKFLOWS = ClassSagas(), PlainHandlers(), Workflows()


def program_for(input: Input) -> Program:
    if isinstance(input, ReceivedByHandler):
        return _PLAIN_HANDLERS
    is_workflow = input.receiver is not None and WorkflowState in input.receiver.cls.__mro__
    return _WORKFLOWS if is_workflow else _CLASS_SAGAS
