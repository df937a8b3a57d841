"""Writes reference.md from the docstrings, and from the comments above fields."""

import ast
import re
from itertools import takewhile
from pathlib import Path

import griffe

import celery_sagas
from celery_sagas.api.settings import Settings

PAGE = Path(__file__).with_name("reference.md")
INTRODUCTION = """# Reference

Use this page to look up a class, a method or a setting. Import each name from `celery_sagas`,
unless its section says otherwise. The page is generated from the source by `make reference`.

This complete example uses the commonest names: [`Sagas`](#sagas), [`workflow`](#workflow),
[`Flow`](#flow), [`Handle`](#handle) and [`Harness`](#harness).

```python
from celery import Celery

from celery_sagas import Flow, Sagas
from celery_sagas.testing import Harness

app = Celery("shop")
sagas = Sagas(app)

@app.task
def charge(order: str) -> str:
    return f"receipt for {order}"

@sagas.workflow
async def checkout(flow: Flow, order: str) -> str:
    return await flow.call(charge.s(order), returns=str)

def test_a_checkout_gives_its_receipt() -> None:
    with Harness(sagas) as harness:
        harness.stub(charge, returns=charge)
        assert checkout.delay("A-1").get() == "receipt for A-1"
```

## Words on this page

| Word | Meaning |
|---|---|
| Saga | A saga is a long process whose state is kept in your database. |
| Workflow | A workflow is a saga that is written as one `async` function, not as a class. |
| Instance, key | An instance is one run of a saga. Its key, such as an order id, names it. |
| Live | An instance is live if it has started, and has not ended, failed or been paused. |
| Handler | A handler is a function or method that takes one message, in one transaction. |
| Timeout | A timeout is a message that a saga has asked to be given at a later time. |
| Call, outcome | A call is a Celery task that a saga runs. Its outcome is a result or an error. |
| Child | A child is a saga that another saga, its parent, has called in place of a task. |
| Undo | An undo is a task that reverses a call if the saga aborts. |
| Lease | A lease is a worker's record that it is running a task. It runs out if the worker dies. |
| Failed list | The failed list keeps work that has failed, until you retry or discard it. |
| Journal | A journal is the stored list of what has happened to one instance. |
| Lookup | A lookup is an indexed field, by which you can find instances without their keys. |
| Limit, share | A limit caps tasks' concurrency or rate. A share is one tenant's part of a limit. |
| Endpoint | An endpoint is one service: the workers that have the same `sagas_endpoint`. |
| Retention | The retention is how long an ended instance is kept, by default `sagas_retention`. |

Unless a method says otherwise, `at` is an aware datetime, and `delay` is a `timedelta` or seconds.
For the next page of a `list`, pass its last item as `after`. Generated ids are lower-case UUIDs.
In a type, a single capital letter such as `T` stands for a type of your own. A filter matches
everything in each field that you leave out.
"""
# What a Sagas object has, under the attribute that holds it.
PARTS = {
    "aio": "aio.AsyncSagas",
    "timeouts": "timeouts.listing.TimeoutList",
    "calls": "calls.listing.CallList",
    "limits": "limits.listing.LimitList",
    "schedules": "schedules.listing.ScheduleList",
    "instances": "instances.control.InstanceControl",
    "failed": "failed.listing.FailedList",
}
SECTIONS = {
    "Starting and following a workflow": "workflow Workflow api.starting.AsyncStarts Handle "
    "api.handle.AsyncHandle Update Progress",
    "In workflows, handlers and tasks": "Flow api.flow.Wait Context TaskSucceeded TaskFailed "
    "RetryPolicy cancelled local_time Sleep ReceiveTimeout",
    "Declaring": "Message Saga starts handles on_timeout on_not_found Lookup",
    "Sending and operating": f"Sagas {' '.join(PARTS.values())} Client",
    "Filters": "Page TimeoutFilter FailedFilter InstanceFilter CallFilter ScheduleFilter",
    "Values": "Timeout ScheduledTask Call Step RewindPreview Instance Event FailedMessage "
    "LimitStatus ShareStatus limits.state.Signed",
    "Statuses and other types": "api.handle.Status instances.models.InstanceStatus "
    "instances.models.WantedStatus calls.models.CallStatus steps.models.StepStatus "
    "api.kinds.Kind api.cron.Overlap limits.models.Why api.times.Delay operations.filters.Time "
    "api.decorators.KeyArgument",
}
# The sections whose names are imported from another module: its path, the title and the names.
MODULES = {
    "console": ("The web console", "create_console django_urls mount_in_flask"),
    "monitor": ("The monitor", "Monitor create_monitor_console"),
    "contrib.alembic": ("Alembic", "include_name include_object"),
    "testing": (
        "Testing",
        "Harness explore Exploration InvariantBroken EndlessLoop PublishedTask Report",
    ),
    "testing.workers": ("Real workers in tests", "LocalWorker"),
    "testing.nodes": ("Nodes for pytest-celery", "WorkerNode BrokerNode"),
}
FIXTURES = ("saga_harness", "saga_worker", "saga_wait")
# The other classes are made by this package, or from the fields that their entries list.
MADE_BY_USERS = (
    *("Sagas", "Client", "Abort", "BackOff", "Monitor"),
    *("Harness", "LocalWorker", "WorkerNode", "BrokerNode"),
)
# Members that have no underscore because other modules of the package use them.
INTERNAL = (
    *("Instance.address", "Monitor.fleet"),
    *("Workflow.begin", "Workflow.returns", "Workflow.start_from", "Workflow.task_names"),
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
    parts += ["## Signals", "Import these from `celery_sagas.signals`.", text(signals)]
    parts += ["\n".join(f"- `{each.name}`: {text(each)}" for each in public(signals))]
    parts += ["## Settings", text(settings), settings_table(settings)]
    for path, (title, names) in MODULES.items():
        parts += [f"## {title}", f"Import these from `celery_sagas.{path}`."]
        parts += [entry(package[path], name) for name in names.split()]
    parts += ["## Fixtures", "pytest finds these by itself, so you need not import them."]
    parts += [entry(package["testing.pytest_plugin"], name) for name in FIXTURES]
    return "\n\n".join(part.strip() for part in parts if part) + "\n"


def entry(module, path):
    found = module[path]
    # Through a re-export, every member would count as imported.
    found = found.final_target if found.is_alias else found
    title = {where: f"sagas.{name}" for name, where in PARTS.items()}.get(path)
    parts = [f"### {title or found.name}"]
    if found.is_attribute:
        # A literal is shown as it is written, for the comments on its values.
        is_literal = str(found.value).startswith("Literal[")
        source = found.source if is_literal else f"{found.name} = {type_of(found.value)}"
        parts += [text(found), f"```text\n{source}\n```"]
    elif found.is_function:
        # A fixture's parameters are not what its user passes.
        parts += ["" if found.name in FIXTURES else f"`{signature(found)}`", text(found)]
    else:
        if found.name in MADE_BY_USERS:
            parts.append(f"`{found.name}{parameters(found['__init__'])}`")
        parts += [text(found), error_bases(found), "\n".join(map(field, fields(found)))]
        methods = (each for each in members(found) if each.is_function)
        parts += [f"**`{signature(each)}`**\n\n{text(each)}".strip() for each in methods]
    return "\n\n".join(filter(None, parts))


def error_bases(cls):
    bases = [f"`{base}`" for base in cls.bases if str(base).endswith(("Error", "Exception"))]
    return f"It is a subclass of {' and '.join(bases)}." if bases else ""


def public(parent):
    members = parent.members.values()
    return [each for each in members if not (each.is_alias or each.name.startswith("_"))]


def members(cls, inherited=False):
    if cls.name == "Wait":  # Users only await it.
        return []
    # A workflow inherits the methods that it shares with a task, and sagas.instances its readers.
    inherited = inherited or cls.name in ("Workflow", "InstanceControl")
    owners = (*cls.mro()[::-1], cls) if inherited else (cls,)
    found = {each.name: each for owner in owners for each in public(owner)}
    return [each for name, each in found.items() if f"{cls.name}.{name}" not in INTERNAL]


def fields(cls):
    return [each for each in members(cls, inherited=True) if each.is_attribute and each.annotation]


def field(attribute):
    meaning = " ".join(text(attribute).split())
    if attribute.parent.name == "Sagas" and attribute.name in PARTS:
        return f"- [`{attribute.name}`](#sagas{attribute.name}) {meaning}"
    return f"- `{attribute.name}: {type_of(attribute.annotation)}` {meaning}".strip()


def type_of(annotation):
    """Return an annotation without what only a type checker or Pydantic reads."""
    node = ast.parse(str(annotation), mode="eval").body
    if isinstance(node, ast.Subscript) and ast.unparse(node.value) == "Annotated":
        node = node.slice.elts[0]
    return re.sub(r"\b(builtins\.|times\.|_(?=[A-Z]\b))", "", ast.unparse(node))


def signature(function):
    result = "" if str(function.returns) in ("None", "Any") else f" -> {type_of(function.returns)}"
    waits = "async " * ("async" in function.labels)
    return f"{waits}{function.name}{parameters(function)}{result}"


def parameters(function):
    shown = []
    for each in function.parameters:
        stars = {"variadic positional": "*", "variadic keyword": "**"}.get(each.kind.value, "")
        if each.kind.value == "keyword-only" and not any(word[0] == "*" for word in shown):
            shown.append("*")
        default = "" if stars or each.default is None else f"={value(function, each.default)}"
        is_own = each.name == "self" or (each.name == "cls" and "classmethod" in function.labels)
        shown += [] if is_own else [f"{stars}{each.name}{default}"]
    return f"({', '.join(shown)})"


def value(function, default):
    """Return a default, with the value of a module's constant in place of its name."""
    return function.module[str(default)].value if re.fullmatch("[A-Z_]+", str(default)) else default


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
