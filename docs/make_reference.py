"""Writes reference.md from the docstrings, and from the comments above fields."""

from itertools import takewhile
from pathlib import Path

import griffe

import celery_sagas
from celery_sagas.api.settings import Settings

PAGE = Path(__file__).with_name("reference.md")
INTRODUCTION = """# Reference

This page is generated from the source by `make reference`. Import these names from `celery_sagas`,
unless a section says otherwise. In every call, `at` is an aware datetime, and `delay` is a
`timedelta` or seconds. For a list's next page, pass its last item as `after`. Generated ids are
lower-case UUIDs.
"""
# What a Sagas object has, under the attribute that holds it.
PARTS = {
    "aio": "aio.AsyncSagas",
    "timeouts": "timeouts.listing.TimeoutList",
    "calls": "calls.listing.CallList",
    "schedules": "schedules.listing.ScheduleList",
    "instances": "instances.listing.InstanceList",
    "failed": "failed.listing.FailedList",
}
SECTIONS = {
    "Declaring": "Message Saga starts handles on_timeout on_not_found workflow Lookup local_time",
    "Starting and following a workflow": "Workflow api.starting.AsyncStarts Handle "
    "api.handle.AsyncHandle Update Progress api.handle.Status",
    "Sending and operating": f"Sagas {' '.join(PARTS.values())} Client",
    "In handlers and workflows": "Context Flow TaskSucceeded TaskFailed Sleep ReceiveTimeout",
    "Filters": "Page TimeoutFilter FailedFilter InstanceFilter CallFilter ScheduleFilter",
    "Values": "Timeout ScheduledTask Call calls.models.CallStatus Step RewindPreview Instance "
    "instances.models.InstanceStatus Event FailedMessage "
    "api.failures.Kind",
}
TESTING = (
    "Harness explore Exploration InvariantBroken EndlessLoop PublishedTask Report "
    "pytest_plugin.saga_harness pytest_plugin.saga_worker pytest_plugin.saga_wait "
    "workers.LocalWorker nodes.WorkerNode nodes.BrokerNode"
)


def page():
    package = griffe.load("celery_sagas", search_paths=[PAGE.parents[1]])
    parts = [INTRODUCTION]
    for title, names in SECTIONS.items():
        parts += [f"## {title}", *(entry(package, name) for name in names.split())]
    errors = set(celery_sagas.__all__) - set(" ".join(SECTIONS.values()).split())
    errors -= {"Change", "JournalEntry"}  # Other names for Event, whose entry says so.
    parts += ["## Errors", *(entry(package, name) for name in sorted(errors))]
    signals, settings = package["signals"], package["api.settings.Settings"]
    parts += ["## Signals", "These are in `celery_sagas.signals`.", text(signals)]
    parts += ["\n".join(f"- `{each.name}`: {text(each)}" for each in public(signals))]
    parts += ["## Settings", text(settings), settings_table(settings)]
    parts += ["## Testing", "These are in `celery_sagas.testing`. The `saga_` ones are fixtures."]
    parts += [entry(package["testing"], name) for name in TESTING.split()]
    return "\n\n".join(part.strip() for part in parts if part) + "\n"


def entry(module, path):
    found = module[path]
    # Through a re-export, every member would count as imported.
    found = found.final_target if found.is_alias else found
    title = {where: f"sagas.{name}" for name, where in PARTS.items()}.get(path)
    parts = [f"### {title or found.name}"]
    if found.is_attribute:
        parts.append(f"```text\n{found.source}\n```")
    elif found.is_function:
        # A decorated one is a fixture, whose parameters are not what its user passes.
        parts += ["" if found.decorators else f"`{signature(found)}`", text(found)]
    else:
        made_by_users = found.name in ("Sagas", "Client", "Abort", "Harness", "LocalWorker")
        parts += [f"`{found.name}{parameters(found['__init__'])}`" if made_by_users else ""]
        parts += [text(found), "\n".join(map(field, fields(found)))]
        methods = (each for each in members(found) if each.is_function)
        parts += [f"**`{signature(each)}`**\n\n{text(each)}".strip() for each in methods]
    return "\n\n".join(filter(None, parts))


def public(parent):
    members = parent.members.values()
    return [each for each in members if not (each.is_alias or each.name.startswith("_"))]


def members(cls):
    # A workflow's own methods serve the engine. Those that users call are inherited.
    if cls.name == "Workflow":
        return [each for each in public(cls.mro()[0]) if "abstractmethod" not in each.labels]
    return public(cls)


def fields(cls):
    if cls.name == "Workflow":
        return [each for each in members(cls) if each.is_attribute and each.annotation]
    inherited = {each.name: each for base in (*cls.mro()[::-1], cls) for each in public(base)}
    return [each for each in inherited.values() if each.is_attribute and each.annotation]


def field(attribute):
    return f"- `{attribute.name}: {attribute.annotation}` {text(attribute)}".strip()


def signature(function):
    result = "" if str(function.returns) in ("None", "Any") else f" -> {function.returns}"
    waits = "async " * ("async" in function.labels)
    return f"{waits}{function.name}{parameters(function)}{result.replace('builtins.', '')}"


def parameters(function):
    shown = []
    for each in function.parameters:
        stars = {"variadic positional": "*", "variadic keyword": "**"}.get(each.kind.value, "")
        if each.kind.value == "keyword-only" and not any(word[0] == "*" for word in shown):
            shown.append("*")
        default = "" if stars or each.default is None else f"={each.default}"
        is_own = each.name == "self" or (each.name == "cls" and "classmethod" in function.labels)
        shown += [] if is_own else [f"{stars}{each.name}{default}"]
    return f"({', '.join(shown)})"


def text(found):
    if found.docstring:
        return found.docstring.value.replace("``", "`")
    above = map(str.strip, reversed(found.module.lines[: found.lineno - 1]))
    comments = list(takewhile(lambda line: line.startswith("# "), above))
    return " ".join(line[2:] for line in reversed(comments))


def settings_table(settings):
    rows = ["| Setting | Default | Meaning |", "|---|---|---|"]
    for name, info in Settings.model_fields.items():
        default = "" if info.is_required() else f"`{info.default!r}`"
        rows.append(f"| `sagas_{name}` | {default} | {text(settings[name])} |")
    return "\n".join(rows)


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
