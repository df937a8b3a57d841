"""Options that several commands share."""

from __future__ import annotations

import sys
from collections.abc import Callable
from datetime import datetime, tzinfo
from functools import partial
from typing import Any, Literal, TypeVar, get_args, get_origin

import click

from celery_sagas.admin.cli.output import remark
from celery_sagas.api.errors import InvalidArgument
from celery_sagas.operations.filters import Filter, is_time
from celery_sagas.operations.times import parse_duration, parse_time, parse_zone

F = TypeVar("F", bound=Callable[..., Any])


class _Typed(click.ParamType):  # type: ignore[type-arg, unused-ignore]
    def __init__(self, name: str, parse: Callable[[str], object]) -> None:
        self.name = name
        self._parse = parse

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        try:
            return self._parse(value) if isinstance(value, str) else value
        except InvalidArgument as error:
            self.fail(str(error), param, ctx)


DURATION = _Typed("duration", parse_duration)


def together(*options: Callable[[F], F]) -> Callable[[F], F]:
    def decorate(command: F) -> F:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


def filters(model: type[Filter]) -> Callable[[F], F]:
    """Give a command an option for each field of the filter, and --tz."""
    return together(*(_option_for(model, name) for name in model.model_fields), zone)


def _option_for(model: type[Filter], name: str) -> Callable[[F], F]:
    info, word = model.model_fields[name], name.replace("_", "-")
    option = partial(click.option, help=(info.description or "").replace("`", ""))
    kind = (*get_args(info.annotation), info.annotation)[0]
    if kind is bool:
        return option(f"--{word}/--no-{word}", default=None)
    if get_origin(kind) is Literal:
        return option(f"--{word}", type=click.Choice(get_args(kind), case_sensitive=False))
    metavar = "TIME" if is_time(model, name) else name.upper()
    return option(f"--{word}", metavar=metavar, multiple=get_origin(kind) is tuple)


def expected_version(help: str) -> Callable[[F], F]:
    return click.option(
        "--expected-version", type=click.IntRange(0, 2**31 - 1), metavar="N", help=help
    )


def typed_time(text: str | None, zone: tzinfo | None, now: datetime) -> datetime | None:
    if text is None:
        return None
    return parse_time(text, zone=zone, now=now, zone_advice="pass --tz Europe/Berlin")


def at_terminal() -> bool:
    return sys.stdin.isatty()


def warn(warning: str, *, yes: bool) -> None:
    """A person is asked whether to go on. A script is only told, and goes on."""
    remark(warning)
    if at_terminal() and not yes:
        click.confirm("Go on?", abort=True, err=True)


def id_or_filter(id: str | None, *, filtered: bool, everything: bool, dry_run: bool) -> None:
    """Require an id, a filter or --all, so that an empty shell variable cannot mean "all"."""
    if id is None and not (filtered or everything):
        raise click.UsageError("Give an ID, a filter, or --all.")
    if id is not None and (filtered or everything or dry_run):
        raise click.UsageError(
            f'"{id}" is taken as an ID, but filters, --all and --dry-run are for many at once. '
            "Drop the ID, or give it as a filter's value."
        )


as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON, for scripts.")
zone = click.option(
    "--tz",
    "zone",
    type=_Typed("zone", parse_zone),
    help="Read and show times in this zone, such as Europe/Berlin.",
)
listing = together(
    click.option(
        "--limit",
        type=click.IntRange(min=1),
        metavar="N",
        help="The most to list. Default: 50 in a table, all as JSON.",
    ),
    click.option("--all", "everything", is_flag=True, help="List all."),
    as_json,
)
one_saga = together(
    click.argument("saga", metavar="{SAGA KEY | ID}"),
    click.argument("key", required=False, metavar=""),
)
signed = together(
    click.option("--reason", help="Why, for the journal."),
    click.option("--actor", help="Who, for the journal. Default: your login and host."),
)
confirmed = click.option("--yes", "-y", is_flag=True, help="Do not ask first.")
bulk = together(
    click.option("--all", "everything", is_flag=True, help="Apply to all, with no filter."),
    click.option("--dry-run", is_flag=True, help="Show what matches, and stop."),
    confirmed,
)
