"""The kinds of users' code that the engine runs. Each takes an input and adds effects."""

from celery_sagas.core.decide import Program
from celery_sagas.core.route import Heard, Input
from celery_sagas.programs.class_saga import ClassSagas
from celery_sagas.programs.plain import PlainHandlers

_CLASS_SAGAS, _PLAIN_HANDLERS = ClassSagas(), PlainHandlers()


def program_for(input: Input) -> Program:
    return _PLAIN_HANDLERS if isinstance(input, Heard) else _CLASS_SAGAS
