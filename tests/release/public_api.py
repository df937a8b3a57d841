"""The public names, settings, flags and routes, one a line. Run it to rewrite public_api.txt."""

import dataclasses
import inspect
from importlib import import_module
from pathlib import Path

import click
from celery import Celery
from pydantic import BaseModel

from celery_sagas import Sagas
from celery_sagas.aio import AsyncSagas
from celery_sagas.api.settings import Settings
from celery_sagas.cli import sagas as command_line
from celery_sagas.console import create_console
from celery_sagas.failed.listing import FailedList
from celery_sagas.limits.listing import LimitList
from celery_sagas.monitor import Monitor, create_monitor_console
from celery_sagas.timeouts.listing import TimeoutList

SNAPSHOT = Path(__file__).with_suffix(".txt")
MODULES = ["", ".signals", ".testing", ".console", ".monitor", ".contrib.alembic"]


def parameters(function):
    """Names, kinds and defaults. How annotations print depends on the Python version."""
    signature = inspect.signature(function)
    bare = [
        each.replace(annotation=each.empty, default=_default(each.default))
        for each in signature.parameters.values()
    ]
    return str(inspect.Signature(bare))


def _default(value):
    plain = value is inspect.Parameter.empty or isinstance(value, str | float | int | tuple | None)
    return value if plain else ...


def describe(name, thing):
    if inspect.isfunction(thing):
        yield name + parameters(thing)
    elif not inspect.isclass(thing):
        yield name
    else:
        yield f"class {name}({', '.join(base.__name__ for base in thing.__bases__)})"
        yield from (f"{name}.{field}" for field in _fields(thing))
        for member, value in vars(thing).items():
            public = not member.startswith(("_", "model_")) or member == "__init_subclass__"
            constructed = member == "__init__" and not dataclasses.is_dataclass(thing)
            if (public or constructed) and member not in _fields(thing):
                yield from describe(f"{name}.{member}", getattr(value, "__func__", value))


def _fields(cls):
    if dataclasses.is_dataclass(cls):
        return [field.name for field in dataclasses.fields(cls)]
    return list(cls.model_fields) if issubclass(cls, BaseModel) else getattr(cls, "_fields", [])


def names():
    for suffix in MODULES:
        module = import_module(f"celery_sagas{suffix}")
        for name in module.__all__:
            yield from describe(f"{module.__name__}.{name}", getattr(module, name))
    yield from describe("sagas.aio", AsyncSagas)
    yield from describe("sagas.timeouts", TimeoutList)
    yield from describe("sagas.limits", LimitList)
    yield from describe("sagas.failed", FailedList)


def settings():
    for name, field in Settings.model_fields.items():
        yield f"setting sagas_{name}" + ("" if field.is_required() else f" = {field.default!r}")


def flags(path, command):
    yield f"command {path}"
    for parameter in command.params:
        yield from (f"command {path} {each}" for each in parameter.opts + parameter.secondary_opts)
    if isinstance(command, click.Group):
        context = click.Context(command)
        for name in command.list_commands(context):
            yield from flags(f"{path} {name}", command.get_command(context, name))


def sites():
    app = Celery("snapshot", broker="memory://", set_as_current=False)
    app.conf.sagas_database_url = "sqlite://"
    return {
        "console": create_console(Sagas(app), auth=False),
        "monitor": create_monitor_console(Monitor(app, "sqlite://"), auth=False),
    }


def routes():
    for name, site in sites().items():
        for rule in site.url_map.iter_rules():
            yield from (f"{name} {verb} {rule.rule}" for verb in rule.methods - {"HEAD", "OPTIONS"})


def public_api():
    lines = {*names(), *settings(), *flags("sagas", command_line), *routes()}
    # These are made by Sagas, never by users.
    lines -= {line for line in lines if line.startswith("sagas.") and "__init__" in line}
    return sorted(lines)


if __name__ == "__main__":
    SNAPSHOT.write_text("\n".join(public_api()) + "\n", encoding="utf-8")
