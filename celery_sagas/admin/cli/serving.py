"""What `console` and `monitor` share: their options, and serving until stopped."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection
from dataclasses import dataclass
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, TextIO, TypeVar

import click

from celery_sagas.admin.cli.options import together

if TYPE_CHECKING:
    from flask import Flask

    from celery_sagas.admin.console.web.guards import Access

PASSWORD_VARIABLE = "SAGAS_CONSOLE_PASSWORD"
Command = TypeVar("Command", bound=Callable[..., Any])


def serving_options(default_port: int) -> Callable[[Command], Command]:
    return together(
        click.option("--host", default="127.0.0.1", show_default=True, help="Where to listen."),
        click.option(
            "--port",
            type=click.IntRange(0, 65535),
            default=default_port,
            show_default=True,
            help="0 picks a free one.",
        ),
        # There is no --password: anyone on the machine can read a command line.
        click.option(
            "--password-file",
            type=click.File(encoding="utf-8-sig"),
            help=f"Ask visitors for the password in this file, or in ${PASSWORD_VARIABLE}.",
        ),
        click.option(
            "--no-auth",
            is_flag=True,
            help="Ask nobody to sign in, because a proxy on this machine does.",
        ),
        click.option(
            "--allowed-host",
            "allowed_hosts",
            multiple=True,
            metavar="NAME",
            help="A host name that browsers may use, besides localhost and IP addresses.",
        ),
        click.option("--read-only", is_flag=True, help="Refuse every change."),
    )


@dataclass(frozen=True)
class Site:
    host: str
    port: int
    access: Access

    def serve(self, app: Flask, name: str) -> None:
        from celery_sagas.admin.console.web.server import serve

        def announce(url: str) -> None:
            secret = self.access.secret
            click.echo(f"The {name} is at {secret.link(url) if secret else url}")
            if secret:
                click.echo("That link works once. Other browsers and scripts need this secret:")
                click.echo(secret.text)

        try:
            serve(app, self.host, self.port, announce)
        except (OSError, OverflowError, ValueError) as error:
            raise click.ClickException(
                f"Cannot listen on {self.host}, port {self.port}: {error}. "
                "Choose another --port or --host."
            ) from None


def checked_site(
    host: str,
    port: int,
    password_file: TextIO | None = None,
    allowed_hosts: Collection[str] = (),
    read_only: bool = False,
    no_auth: bool = False,
) -> Site:
    if not (find_spec("flask") and find_spec("waitress")):
        raise click.ClickException(
            'This command needs Flask and waitress. Install celery-sagas with the extra "console".'
        )
    from celery_sagas.admin.console.web.guards import Access, is_loopback
    from celery_sagas.admin.console.web.sign_in import Secret

    password = _password(password_file)
    if password and no_auth:
        source = "--password-file" if password_file else PASSWORD_VARIABLE
        raise click.UsageError(f"--no-auth would ignore the password from {source}. Drop one.")
    if password is None and not is_loopback(host):
        raise click.UsageError(
            f"Anyone who can reach {host} could change your sagas, so it needs authentication. "
            f"Set {PASSWORD_VARIABLE} or --password-file, or leave out --host."
        )
    secret = None if password or no_auth else Secret()
    access = Access(password, (*allowed_hosts, host), read_only, auth=not no_auth, secret=secret)
    return Site(host, port, access)


def _password(file: TextIO | None) -> str | None:
    try:
        text = file.read() if file else os.environ.get(PASSWORD_VARIABLE)
    except UnicodeDecodeError:
        raise click.UsageError("The password file is not UTF-8 text. Save it as that.") from None
    if text is not None and not text.strip():
        raise click.UsageError(f"{file.name if file else PASSWORD_VARIABLE} holds no password.")
    return text and text.strip()
