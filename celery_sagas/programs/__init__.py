"""The kinds of users' code that the engine runs. Each takes an input and adds effects."""

from celery_sagas.core.decide import Program
from celery_sagas.core.route import Heard, Input
from celery_sagas.programs.class_saga import ClassSagas
from celery_sagas.programs.plain import PlainHandlers


class Programs:
    """The programs of one transaction, which may keep sagas' objects from input to input."""

    def __init__(self) -> None:
        self.class_sagas = ClassSagas()
        self._plain = PlainHandlers()

    def __call__(self, input: Input) -> Program:
        return self._plain if isinstance(input, Heard) else self.class_sagas
