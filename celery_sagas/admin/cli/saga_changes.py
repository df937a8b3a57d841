"""`sagas pause`, `resume`, `abort`, `terminate`, `edit` and `erase`."""

from __future__ import annotations

from typing import Any

import click

from celery_sagas.admin.cli import options
from celery_sagas.admin.cli.context import (
    current_operations,
    named_saga,
    typed_filter,
)
from celery_sagas.admin.cli.files import inline_or_file
from celery_sagas.admin.cli.many import run_bulk
from celery_sagas.admin.cli.output import echo, remark
from celery_sagas.admin.cli.views import Views
from celery_sagas.api.errors import NotFound
from celery_sagas.instances.changes import MEANINGS, Action, SagaChange
from celery_sagas.instances.models import InstanceFilter
from celery_sagas.operations.bulk import describe

_PAST = {"abort": "Aborting", "edit": "Edited", "rewind": "Rewound"}
change_options = options.together(
    click.argument("names", nargs=-1, metavar="[SAGA KEY | ID]"),
    options.expected_version(
        "Change nothing unless the saga is at this version, as `show` gives it."
    ),
    options.signed,
    options.filters(InstanceFilter),
    options.bulk,
)


@click.command()
@change_options
def pause(**given: Any) -> None:
    """Make a saga's messages and timeouts wait, or those of all that match."""
    change_sagas("pause", **given)


@click.command()
@click.option("--shift-timeouts", is_flag=True, help="Put its timeouts off by the pause's length.")
@change_options
def resume(**given: Any) -> None:
    """Let a paused saga go on, or all that match."""
    change_sagas("resume", **given)


@click.command()
@change_options
def abort(**given: Any) -> None:
    """Undo a saga's calls and end it, or all that match."""
    change_sagas("abort", **given)


@click.command()
@change_options
def terminate(**given: Any) -> None:
    """End a saga at once, undoing nothing, or all that match."""
    change_sagas("terminate", **given)


@click.command()
@click.option(
    "--set",
    "assignments",
    metavar="FIELD=VALUE",
    multiple=True,
    help="A field to set. Repeat it for more.",
)
@click.option("--state", metavar="JSON", help="A whole new state, or @FILE that holds one.")
@change_options
def edit(state: str | None, **given: Any) -> None:
    """Change a saga's state, or set fields in all that match."""
    change_sagas("edit", state=inline_or_file(state), **given)


@click.command()
@change_options
def erase(**given: Any) -> None:
    """End a saga and remove all that is stored for it, or all that match."""
    change_sagas("erase", **given)


def change_sagas(
    action: Action,
    *,
    names: tuple[str, ...],
    expected_version: int | None,
    reason: str | None,
    actor: str | None,
    everything: bool,
    dry_run: bool,
    yes: bool,
    shift_timeouts: bool = False,
    assignments: tuple[str, ...] = (),
    state: str | None = None,
    to: int | str | None = None,
    undo: bool | None = None,
    force: bool = False,
    **filters: Any,
) -> None:
    operations = current_operations(actor)
    where = typed_filter(operations, InstanceFilter, filters)
    if len(names) > 2:
        advice = "Set fields with --set FIELD=VALUE." * (action == "edit")
        raise click.UsageError(f"Name one saga, and put a key with spaces in quotes. {advice}")
    first, key = (*names, None, None)[:2]
    # A rewind has a preview even for one workflow.
    is_for_many = dry_run and action != "rewind"
    options.id_or_filter(
        first, filtered=where != InstanceFilter(), everything=everything, dry_run=is_for_many
    )
    try:
        saga = None if first is None else named_saga(operations, first, key)
    except NotFound:
        if not (first and key and operations.sagas.stop_start(first, key, action, reason)):
            raise
        echo(f"{first} {key} had not started yet, and now never will.")
        return
    saga_type = saga.saga_type if saga else where.saga
    fields = operations.sagas.fields(saga_type, assignments) if assignments else {}
    change = SagaChange(action, shift_timeouts, fields, state, to, undo, force)
    if saga is not None and to is not None:
        preview = operations.sagas.rewind_preview(saga, to)
        echo(f"Rewinding {saga.saga_type} {saga.key} forgets these steps:")
        Views(operations.now(), filters["zone"]).steps(preview.forgotten)
        if preview.undoable:
            how = {True: "are run", False: "are dropped", None: "need --undo or --no-undo"}[undo]
            echo(f"These undos {how}: {', '.join(str(each.undo) for each in preview.undoable)}.")
        if dry_run:
            if preview.needs_force and undo is not False:
                echo(f"It needs --force. {preview.needs_force}")
            return
        if options.at_terminal() and not yes and (undo is not None or not preview.undoable):
            options.warn(MEANINGS[action], yes=yes)
            # While they were read, the workflow may have taken steps that were not shown.
            expected_version = preview.version if expected_version is None else expected_version
    if saga is not None:
        if action in ("abort", "terminate", "erase") and options.at_terminal() and not yes:
            options.warn(
                f"This will {action} {saga.saga_type} {saga.key}. {MEANINGS[action]}", yes=yes
            )
        after = operations.sagas.change(
            saga, change, expected_version=expected_version, reason=reason
        )
        outcome = {"edit": f"edited, and at version {after.version}", "erase": "erased"}
        outcome["rewind"] = f"rewound, and {after.status}"
        echo(f"{saga.saga_type} {saga.key} is {outcome.get(action) or after.status}.")
        if action == "erase":
            for left in operations.journals.of(after.address, limit=1).items[0].effects:
                remark(
                    f"Messages left because another receiver still needs them: {left['count']}."
                    if "count" in left
                    else f"Its child {left['type']} {left['key']} keeps its own data. Erase it too."
                )
        return
    if expected_version is not None:
        raise click.UsageError("--expected-version is about one saga. Give its type and key.")
    now = operations.now()
    order = operations.sagas.order(where, change, now)
    run_bulk(
        operations.bulk,
        order,
        operations.sagas.preview(where, change, now),
        Views(now, filters["zone"]).sagas,
        filters=filters,
        verb=(action.capitalize(), _PAST.get(action, f"{action.capitalize()}d")),
        detail=describe(order.details, str),
        warnings=[MEANINGS[action]],
        reason=reason,
        dry_run=dry_run,
        yes=yes,
    )
