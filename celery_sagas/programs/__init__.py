"""The kinds of users' code that the engine runs. Each takes an input and adds effects."""

from celery_sagas.api.workflow import WorkflowState
from celery_sagas.core.decide import Program
from celery_sagas.core.route import Heard, Input
from celery_sagas.programs.class_saga import ClassSagas
from celery_sagas.programs.plain import PlainHandlers
from celery_sagas.programs.workflow import Workflows

_CLASS_SAGAS, _PLAIN_HANDLERS, _WORKFLOWS = ClassSagas(), PlainHandlers(), Workflows()


def program_for(input: Input) -> Program:
    if isinstance(input, Heard):
        return _PLAIN_HANDLERS
    is_workflow = input.receiver is not None and WorkflowState in input.receiver.cls.__mro__
    return _WORKFLOWS if is_workflow else _CLASS_SAGAS
