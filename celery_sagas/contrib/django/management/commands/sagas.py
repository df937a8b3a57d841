"""``manage.py sagas``: the same commands as ``celery sagas``."""

from argparse import REMAINDER
from typing import Any

from django.core.management.base import BaseCommand, CommandError

from celery_sagas.admin.cli import sagas as commands
from celery_sagas.contrib.django import sagas

# Django has acted on these before a command runs.
_DJANGO_OPTIONS = ("--settings", "--pythonpath")


class Command(BaseCommand):  # type: ignore[misc]
    help = commands.help
    requires_system_checks: list[str] = []

    def add_arguments(self, parser: Any) -> None:
        parser.add_argument("args", nargs=REMAINDER)

    def run_from_argv(self, argv: list[str]) -> None:
        arguments, words = [], iter(argv[2:])
        for word in words:
            if word in _DJANGO_OPTIONS:
                next(words, None)
            elif word.partition("=")[0] not in _DJANGO_OPTIONS:
                arguments.append(word)
        _run(arguments)

    def print_help(self, prog_name: str, subcommand: str) -> None:
        _run(["--help"])

    def handle(self, *args: str, **options: Any) -> None:
        """For ``call_command``, which must not end the process."""
        try:
            _run(list(args))
        except SystemExit as end:
            if end.code:
                raise CommandError(f"sagas {' '.join(args)} failed.", returncode=end.code) from None


def _run(arguments: list[str]) -> None:
    commands.main(arguments, prog_name="manage.py sagas", obj=sagas)
