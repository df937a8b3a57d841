"""Errors as one message and an exit code, rather than a traceback."""

from collections.abc import Iterator
from contextlib import contextmanager

import click

from celery_sagas.admin.cli.output import printable_lines
from celery_sagas.api.errors import InvalidArgument, SagasError
from celery_sagas.store.faults import fault_of

REFUSED, BAD_INPUT, UNREACHABLE = 1, 2, 3


class CommandError(click.ClickException):
    def __init__(self, message: str, exit_code: int) -> None:
        super().__init__(printable_lines(message))
        self.exit_code = exit_code  # type: ignore[misc, unused-ignore]


@contextmanager
def explained() -> Iterator[None]:
    try:
        yield
    except InvalidArgument as error:
        raise CommandError(str(error), BAD_INPUT) from None
    except SagasError as error:
        raise CommandError(str(error), REFUSED) from None
    except Exception as error:
        if (message := database_trouble(error)) is None:
            raise
        raise CommandError(message, UNREACHABLE) from None


def database_trouble(error: Exception) -> str | None:
    """Explain a database's error in one line. Returns None for any other error."""
    fault = fault_of(error)
    # A refused login or a missing database is no outage, but it is as little a bug.
    if fault is None and type(error).__name__ != "OperationalError":
        return None
    cause = str(getattr(error, "orig", error)).strip().partition("\n")[0]
    if fault == "conflict":
        return f"The database is busy with these rows. Try again. ({cause})"
    return f"The database cannot be used: {cause}"
