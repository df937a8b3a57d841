"""Generated canvases, whose tasks write down all that they were given."""

import random
from typing import Any

from celery import chain, chord, group
from celery.canvas import Signature

from celery_sagas import (
    Flow,
    InvalidArgument,
    Message,
    Saga,
    TaskFailed,
    TaskSucceeded,
    Unrecoverable,
    starts,
)
from tests.tasks.work import Journal

UNDONE = "what the undone task returned"
_ABSENT = "not given"
VALUES = (0, -1.5, None, "", "é", [], [1, [2]], {"a": {"b": None}}, (1, 2), {1: 2})


class Maker:
    """The same seed makes the same canvas. Its tasks' labels start with `run`."""

    def __init__(self, app, seed, run, swaps=0):
        """`swaps` is the share of its tasks that become workflows which do the same."""
        self.swaps, self.swapping = swaps, random.Random(seed)
        self.app, self.run, self.random, self.count = app, run, random.Random(seed), 0

    def chance(self, odds):
        return self.random.random() < odds

    def label(self):
        self.count += 1
        return f"{self.run}:t{self.count}"

    def make(self):
        signature = self.any(self.random.choice((0, 1, 1, 2, 2, 2, 3)))
        if self.chance(0.15):
            signature.set(task_id=f"{self.run}:chosen")
        elif self.chance(0.1):
            signature.freeze()
        return signature

    def task(self, name="step", fails=0.04):
        args = self.random.sample(VALUES, self.random.choice((0, 0, 1, 2)))
        kwargs = {"label": self.label()}
        if self.chance(0.25):
            kwargs["named"] = self.random.choice(VALUES)
        if self.chance(fails):
            kwargs["fails"] = True
        if name == "step" and self.swapping.random() < self.swaps:
            name = "step_flow"
        return self.app.signature(name, args, kwargs, immutable=self.chance(0.25))

    def several(self, depth, counts):
        parts = [self.any(depth - 1) for _ in range(self.random.choice(counts))]
        # With groups in a generated header, Celery may order the results by their random ids.
        return (part for part in parts) if self.chance(0.15) and depth == 1 else parts

    def any(self, depth):
        kind = self.random.choice(("task", "chain", "pipe", "group", "chord")) if depth else "task"
        if kind == "task":
            signature = self.task()
        elif kind == "chain":
            signature = chain(*self.several(depth, (1, 2, 2, 3)))
        elif kind == "pipe":
            signature = self.any(depth - 1) | self.any(depth - 1)
        elif kind == "group":
            signature = group(self.several(depth, (1, 2, 2, 3)), app=self.app)
        else:
            signature = chord(self.several(depth, (0, 1, 2, 2, 3)), self.any(depth - 1))
        return self.adorned(signature)

    def adorned(self, signature):
        if self.chance(0.08):
            signature = signature.clone(args=("partial",))
        if self.chance(0.04):
            signature = signature.clone(kwargs={"late": 1})
        if self.chance(0.04):
            signature.set(immutable=True)
        if self.chance(0.1):
            signature.link(self.task(fails=0))
        if self.chance(0.15):
            signature.link_error(self.task(self.random.choice(("errback", "step")), fails=0))
        if self.chance(0.03):
            signature.set(link_error=[self.task("errback", fails=0)])
        if self.chance(0.1):
            signature.stamp(**{self.random.choice(("order", "batch")): self.count})
        if self.chance(0.08):
            signature.set(headers={"note": self.count})
        if self.chance(0.05):
            signature.set(time_limit=600 + self.count)
        return signature


def _step(app, run, name, *args):
    return app.signature("step", args, {"label": f"{run}:{name}"})


def _with_args(signature, *args):
    signature.args = args
    return signature


#: What the generator does not make.
SHAPES = {
    "map": lambda app, run: app.tasks["item"].map([f"{run}:a", f"{run}:b"]),
    "starmap": lambda app, run: app.tasks["item"].starmap([(f"{run}:a", 1), (f"{run}:b", 2)]),
    "chunks": lambda app, run: app.tasks["item"].chunks([(f"{run}:{n}",) for n in range(3)], 2),
    "chain with arguments": lambda app, run: _with_args(
        _step(app, run, "a") | _step(app, run, "b"), 7
    ),
    "chain with an empty end": lambda app, run: chain(
        _step(app, run, "a"), chain(app=app), app=app
    ),
    "chain with an empty start": lambda app, run: chain(
        chain(app=app), _step(app, run, "a"), app=app
    ),
    "immutable chain": lambda app, run: (_step(app, run, "a") | _step(app, run, "b")).set(
        immutable=True
    ),
    "generated header": lambda app, run: chord(
        (group([_step(app, run, name) for name in names]) for names in ["abc"]),
        _step(app, run, "d"),
    ),
    "chord with no body": lambda app, run: chord([_step(app, run, "a")]),
    "group with a wrong argument": lambda app, run: group(
        app.signature("item", [f"{run}:a"], {"colour": 1}), _step(app, run, "b")
    ),
    "one task twice": lambda app, run: group([_step(app, run, "a")] * 2) | _step(app, run, "b"),
    "signature as an argument": lambda app, run: _step(app, run, "a", Signature("item", [1])),
}


def build(app, shape, run, swaps=0):
    if shape in SHAPES:
        return SHAPES[shape](app, run)
    return Maker(app, int(shape), run, swaps).make()


class Run(Message):
    shape: str
    run: str
    as_undo: bool
    swaps: float = 0


class Caller(Saga, key="run"):
    run: str
    refused: bool = False
    outcomes: list[object] = []

    @starts
    def start(self, message: Run, ctx):
        canvas = build(_app, message.shape, self.run, message.swaps)
        try:
            if message.as_undo:
                first = _app.signature("undone", queue=_app.conf.sagas_endpoint)
                ctx.call(first, undo=canvas, on_success=self.abort)
            else:
                ctx.call(canvas, on_success=self.succeeded, on_failure=self.failed)
        except InvalidArgument:
            self.refused = True

    def abort(self, outcome: TaskSucceeded[str], ctx):
        ctx.abort()

    def succeeded(self, outcome: TaskSucceeded[object], ctx):
        self.outcomes.append(outcome.result)

    def failed(self, outcome: TaskFailed, ctx):
        self.outcomes.append("failed")


def register(sagas, app):
    global _app
    _app = app
    sagas.register(Caller)

    def note(label, request, **details):
        Journal(app.conf.journal).add(
            label,
            id=request.id,
            parent=request.parent_id,
            root=request.root_id,
            stamps=request.stamps or None,
            note=request.get("note"),
            timelimit=request.timelimit,
            queue=request.delivery_info and request.delivery_info["routing_key"],
            **details,
        )

    @app.task(name="step", bind=True, shared=False)
    def step(self, *args, label, fails=False, **kwargs):
        note(label, self.request, args=args, kwargs=kwargs)
        if fails:
            raise RuntimeError(label.partition(":")[2])
        return {label.partition(":")[2]: args}

    @sagas.workflow(name="step_flow", attempts=1)
    async def step_flow(
        flow: Flow,
        a: Any = _ABSENT,
        b: Any = _ABSENT,
        c: Any = _ABSENT,
        d: Any = _ABSENT,
        e: Any = _ABSENT,
        f: Any = _ABSENT,
        *,
        label: str,
        fails: bool = False,
        named: Any = _ABSENT,
        late: Any = _ABSENT,
    ) -> Any:
        args = [each for each in (a, b, c, d, e, f) if each != _ABSENT]
        kwargs = {k: v for k, v in {"named": named, "late": late}.items() if v != _ABSENT}
        await flow.call(write_down.s(label, args, kwargs))
        if fails:
            raise Unrecoverable(label.partition(":")[2])
        return {label.partition(":")[2]: args}

    @app.task(name="write_down", shared=False)
    def write_down(label, args, kwargs):
        Journal(app.conf.journal).add(label, args=args, kwargs=kwargs, is_workflow=True)

    @app.task(name="errback", shared=False)
    def errback(*args, label, **kwargs):
        errors = [type(each).__name__ for each in args if isinstance(each, Exception)]
        Journal(app.conf.journal).add(label, errors=errors, kwargs=kwargs)

    @app.task(name="item", shared=False)
    def item(label, number=0):
        note(label, app.current_worker_task.request, args=[number])
        return number

    @app.task(name="undone", shared=False)
    def undone():
        return UNDONE
