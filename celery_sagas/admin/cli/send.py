"""`sagas send`: one message, or a file of them."""

from __future__ import annotations

from datetime import tzinfo
from pathlib import Path
from typing import Literal

import click

from celery_sagas.admin.cli import options
from celery_sagas.admin.cli.context import current_operations, current_sagas
from celery_sagas.admin.cli.files import read_text
from celery_sagas.admin.cli.many import follow
from celery_sagas.admin.cli.output import counted, echo, remark
from celery_sagas.admin.operations.cells import Conventions
from celery_sagas.admin.operations.loading import Load, MessageReader
from celery_sagas.admin.operations.sending import OperatorSender
from celery_sagas.api.errors import InvalidArgument
from celery_sagas.api.message import Message
from celery_sagas.operations.names import Names
from celery_sagas.operations.payloads import typed_object

_WORKBOOKS = (".xlsx", ".xlsm", ".xls", ".ods", ".numbers")


@click.command()
@click.argument("type_name", metavar="TYPE")
@click.argument("content", nargs=-1, metavar="[JSON | FIELD=VALUE...]")
@click.option("--file", "path", type=Path, help="A CSV or JSON Lines file; - is standard input.")
@click.option("--to", metavar="ENDPOINT", help="Send to another endpoint.")
@click.option("--header", "headers", multiple=True, metavar="NAME=VALUE", help="Add a header.")
@click.option("--message-id", help="One message's id. A second send with this id does nothing.")
@click.option("--at", metavar="TIME", help="Deliver one message then, as in +2h.")
@options.zone
@click.option("--column", "columns", multiple=True, metavar="HEADING=FIELD", help="Map a column.")
@click.option("--date-order", type=click.Choice(["dmy", "mdy"]), help="How to read 03/04/2031.")
@click.option("--decimal", type=click.Choice([".", ","]), help="The file's decimal mark.")
@click.option("--encoding", default="utf-8", show_default=True, help="The file's encoding.")
@click.option("--dry-run", is_flag=True, help="Check, and send nothing.")
def send(
    type_name: str,
    content: tuple[str, ...],
    path: Path | None,
    to: str | None,
    headers: tuple[str, ...],
    message_id: str | None,
    at: str | None,
    zone: tzinfo | None,
    columns: tuple[str, ...],
    date_order: Literal["dmy", "mdy"] | None,
    decimal: str | None,
    encoding: str,
    dry_run: bool,
) -> None:
    """Send a message of TYPE, or one for each row of a file.

    A file is checked whole before anything is sent, and loading it again sends nothing twice.
    """
    if path is not None and (content or message_id or at):
        raise click.UsageError("Fields, --message-id and --at are for one message, not a --file.")
    now = current_operations().now()
    sagas = current_sagas()
    cls = Names(sagas._parts.registry).message_class(type_name)
    sending = OperatorSender(sagas, to=to, headers=_pairs(headers, "--header"))
    sending.check_destination(cls)
    reader = MessageReader(cls, Conventions(zone, date_order, decimal), sending.check)
    if path is not None:
        load = _load(reader, path, encoding, _pairs(columns, "--column"))
        _note_ignored(reader)
        _send_file(sending, load, dry_run)
        return
    message, due = _typed(reader, content), options.typed_time(at, zone, now)
    _note_ignored(reader)
    if dry_run:
        echo(f"Would send {message.model_dump_json()}")
    else:
        echo(sending.send(message, message_id=message_id, at=due))


def _note_ignored(reader: MessageReader[Message]) -> None:
    if reader.ignored:
        remark(f"Ignored, as the message has no such field: {', '.join(sorted(reader.ignored))}.")


def _typed(reader: MessageReader[Message], content: tuple[str, ...]) -> Message:
    if len(content) == 1 and content[0].lstrip().startswith(("{", "[")):
        return reader.from_json(typed_object(content[0], current_sagas().settings.max_bytes))
    return reader.from_cells(_pairs(content, "A field"))


def _load(
    reader: MessageReader[Message], path: Path, encoding: str, columns: dict[str, str]
) -> Load[Message]:
    if path.suffix.lower() in _WORKBOOKS:
        raise InvalidArgument(f"{path} is a workbook. Save its sheet as CSV UTF-8, and send that.")
    text = read_text(path, encoding, "Save it as UTF-8, or pass --encoding cp1252 or utf-16.")
    try:
        is_json = path.suffix.lower() in (".jsonl", ".ndjson", ".json") or text.lstrip()[:1] == "{"
        return reader.json_lines(text) if is_json else reader.csv(text, columns)
    except InvalidArgument as error:
        raise InvalidArgument(f"Nothing was sent from {path}.\n{error}") from None


def _send_file(sending: OperatorSender, load: Load[Message], dry_run: bool) -> None:
    for note in load.notes:
        remark(note)
    rows = counted(len(load.messages), "message")
    if dry_run:
        echo(f"Would send {rows}. The first:\n{load.messages[0].model_dump_json()}")
        return
    done = follow(sending.send_all(load), len(load.messages), f"Send {rows}")
    before = f" Left out {done.skipped:,} that an earlier load sent." if done.skipped else ""
    echo(f"Sent {counted(done.changed, 'message')}.{before}")


def _pairs(arguments: tuple[str, ...], what: str) -> dict[str, str]:
    pairs: dict[str, str] = {}
    for argument in arguments:
        name, equals, value = argument.partition("=")
        if not equals:
            raise InvalidArgument(
                f'{what} is written NAME=VALUE, not "{argument}". A file needs --file.'
            )
        if name.strip() in pairs:
            raise InvalidArgument(f'"{name}" is given twice.')
        pairs[name.strip()] = value.strip()
    return pairs
