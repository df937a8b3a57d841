"""The names, settings, flags and routes that the manual shows. Run it to rewrite public_api.txt."""

import dataclasses
import inspect
import re
from importlib import import_module
from pathlib import Path
from pkgutil import resolve_name

import click
from celery import Celery
from pydantic import BaseModel

from celery_sagas import Sagas
from celery_sagas.api.settings import Settings
from celery_sagas.cli import sagas as command_line
from celery_sagas.console import create_console
from celery_sagas.monitor import Monitor, create_monitor_console
from docs.make_reference import PARTS

ROOT = Path(__file__).parents[2]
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
        errors = [base.__name__ for base in thing.__bases__ if issubclass(base, BaseException)]
        yield f"class {name}({', '.join(errors)})".removesuffix("()")
        yield from (f"{name}.{field}" for field in _fields(thing))
        ours = [cls for cls in thing.__mro__[::-1] if cls.__module__.startswith("celery_sagas")]
        for member, value in {k: v for cls in ours for k, v in vars(cls).items()}.items():
            public = not member.startswith(("_", "model_")) or member == "__init_subclass__"
            constructed = member == "__init__" and not dataclasses.is_dataclass(thing)
            if (public or constructed) and member not in _fields(thing):
                yield from describe(f"{name}.{member}", getattr(value, "__func__", value))


def _fields(cls):
    if dataclasses.is_dataclass(cls):
        return [field.name for field in dataclasses.fields(cls)]
    return list(cls.model_fields) if issubclass(cls, BaseModel) else getattr(cls, "_fields", [])


def exported():
    for suffix in MODULES:
        module = import_module(f"celery_sagas{suffix}")
        yield from ((f"{module.__name__}.{name}", getattr(module, name)) for name in module.__all__)


def names():
    for name, thing in exported():
        if inspect.isclass(thing) and not name.endswith(f".{thing.__name__}"):
            yield f"{name} = {thing.__name__}"
        else:
            yield from describe(name, thing)
    for name, path in PARTS.items():
        yield from describe(f"sagas.{name}", resolve_name(f"celery_sagas.{path}"))


def settings():
    for name, field in Settings.model_fields.items():
        yield f"setting sagas_{name}" + ("" if field.is_required() else f" = {field.default!r}")


def flags(path, command):
    yield f"command {path}"
    for parameter in command.params:
        spellings = parameter.opts + parameter.secondary_opts
        yield from (f"command {path} {each}" for each in spellings if each.startswith("-"))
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


class Manual:
    """Says whether the manual shows what a line of the snapshot names."""

    def __init__(self):
        pages = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
        self.pages = {page.stem: page.read_text(encoding="utf-8") for page in pages}
        self.text = "\n".join(self.pages.values())
        entries = re.split(r"(?m)^###? (.*)\n", self.pages["reference"])
        self.entries = dict(zip(entries[1::2], entries[2::2], strict=True))

    def shows(self, line):
        kind, *words = line.split()
        if kind == "setting":
            return f"| `{words[0]}` |" in self.entries["Settings"]
        if kind == "command":
            return self._shows_command(words[1:])
        if kind in ("console", "monitor"):
            path = re.sub(r"<.*?>", r"[^/\\s`]+", words[1])
            return bool(re.search(rf"(`|:\d+){path}[`?'\s]", self.pages[kind]))
        return self._shows_name(line)

    def _shows_command(self, words):
        if not words:
            return True
        *group, last = words
        code = rf"(?<![\w-]){last}(?![\w-])" if last[0] == "-" else rf"[` ]{' '.join(words)}\b"
        is_shown = re.search(code, self.text) or f"`{last}`" in self.pages["command-line"]
        return bool(is_shown) and self._shows_command(group)

    def _shows_name(self, line):
        path = re.match(r"(?:class )?([\w.]+)", line)[1]
        if " = " in line:
            return f"`{path.rpartition('.')[2]}`" in self.entries.get(line.split()[-1], "")
        modules = r"^celery_sagas\.(testing\.|console\.|monitor\.|contrib\.alembic\.)?"
        name = re.sub(modules, "", path)
        if name in self.entries:
            return True
        owner, _, member = name.rpartition(".")
        entry = self.entries.get("Signals" if owner == "signals" else owner, "")
        if member == "__init_subclass__":
            return all(f"`{keyword}" in entry for keyword in re.findall(r"(\w+)=", line))
        if member == "__init__":
            return entry.lstrip().startswith(f"`{owner}(")
        return bool(re.search(rf"(?m)^(- \[?|\*\*)`(async )?{member}[`:(]", entry))


def public_api():
    lines = {*names(), *settings(), *flags("sagas", command_line), *routes()}
    return sorted(filter(Manual().shows, lines))


if __name__ == "__main__":
    SNAPSHOT.write_text("\n".join(public_api()) + "\n", encoding="utf-8")
