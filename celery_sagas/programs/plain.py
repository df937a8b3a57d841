"""Plain handlers: functions with no saga."""

from celery_sagas.core.decide import Attempt
from celery_sagas.core.route import Heard


class PlainHandlers:
    def refusal(self, attempt: Attempt, input: Heard) -> None:
        """They take every message."""

    def step(self, attempt: Attempt, input: Heard) -> None:
        attempt.call(input.receiver, input.message)
