"""`celery -A proj sagas ...`.

Celery imports this module for every one of its commands, so a subcommand's module is imported only
when it is asked for.
"""

from __future__ import annotations

from importlib import import_module
from typing import Any

import click

# Command name: module and attribute.
_COMMANDS = {
    "migrate": ("deploy", "migrate"),
    "check": ("deploy", "check"),
    "reindex": ("deploy", "reindex"),
    "status": ("status", "status"),
    "timeouts": ("timeouts", "timeouts"),
    "calls": ("calls", "calls"),
    "schedules": ("schedules", "schedules"),
    "limits": ("limits", "limits"),
    "failed": ("failed", "failed"),
    "bulk": ("bulk", "bulk"),
    "list": ("instances", "list_sagas"),
    "show": ("instances", "show"),
    "journal": ("instances", "journal"),
    **{
        name: ("saga_changes", name)
        for name in ("pause", "resume", "abort", "terminate", "edit", "erase")
    },
    **{name: ("repair", name) for name in ("steps", "rewind", "export")},
    "unreceived": ("instances", "unreceived"),
    "send": ("send", "send"),
    "diagram": ("instances", "diagram"),
    "console": ("console", "console"),
    "monitor": ("monitor", "monitor"),
}


class _Group(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        module, attribute = _COMMANDS[cmd_name]
        command: click.Command = getattr(import_module(f"{__name__}.{module}"), attribute)
        return command

    def invoke(self, ctx: click.Context) -> Any:
        from celery_sagas.admin.cli.errors import explained

        with explained():
            return super().invoke(ctx)


@click.group(cls=_Group)
def sagas(**preload_options: object) -> None:
    """Look at and change sagas, their timeouts, calls and failed messages."""
