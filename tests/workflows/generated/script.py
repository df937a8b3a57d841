"""The workflow that runs a scenario's code, and publishes a note of all that it is given."""

from datetime import datetime, timezone
from typing import Any
from zlib import crc32

from celery import signature

from celery_sagas import Abort, CallFailed, Cancelled, Message, Rejected, RetryPolicy, workflow

EPOCH = datetime(2031, 1, 1, tzinfo=timezone.utc)


class Start(Message):
    key: str = "main"
    label: str
    tags: set[str] = {"ann", "bob"}
    # For a child: its code. For a restart: what it said of the undos.
    code: Any = None
    restart: dict[str, bool] | None = None


class Ping(Message):
    key: str = "main"
    label: str
    bad: bool = False


class Pong(Message):
    key: str = "main"
    label: str
    bad: bool = False


class Answer(Message):
    label: str


class Note(Message):
    run: str
    # How many notes the code remembers having made before, and a checksum of those.
    number: int
    memory: int
    seconds: float
    what: list[Any]


class Stepped(Message):
    path: str
    fails: bool


class Boom(Exception):
    def __init__(self, path, *, detail):
        super().__init__(path)
        self.detail = detail


class Declined(Exception):
    """What a task raises, with its path, for a call to list in `raises`."""


class Crash(Exception):
    """What a bad message makes the code raise, with its label."""


def remember(memory, what):
    return crc32(repr(what).encode(), memory)


def seconds_at(moment):
    return (moment - EPOCH).total_seconds()


def workflows(scenario, runs, calls):
    """Return the scenario's workflow, for key "main" and for its children.

    `runs` gains each run's name, with its key, its instance and the message that began it.
    `calls` gains the path of each call, with its options.
    """

    def name_run(ctx, start) -> str:
        facts = {"key": start.key, "saga": ctx.saga_id, "message": ctx.message_id}
        facts |= {"label": start.label, "restart": start.restart}
        # An attempt that was rolled back has had the same name.
        same = [name for name, each in runs.items() if each["label"] == start.label]
        known = (name for name in same if runs[name]["message"] == ctx.message_id)
        runs[name := next(known, f"{start.label}#{len(same)}")] = facts
        return name

    @workflow(key="key", receives=[Ping, Pong], name="generated", **scenario["options"])
    async def generated(flow, start: Start):
        script = Script(flow, start, await flow.step(name_run, start), calls)
        script.note("began")
        try:
            await script.run(start.code or scenario["code"], script.name)
        except (Cancelled, Abort) as ending:
            script.note("ended", type(ending).__name__)
            raise
        if start.key == "main":
            script.reply(start, to=start)
        script.note("ended", "returned")
        return {"path": start.key, "effect": script.name}

    return generated


def step(ctx, path, basket, fails_until) -> set[str]:
    basket.append(path)
    ctx.publish(Stepped(path=path, fails=(fails := seconds_at(ctx.now) < fails_until)))
    if fails:
        raise Boom(path, detail=len(basket)) from KeyError(path)
    return {"cat", "dog"}


class Script:
    """One run. A `path` names one visit to one node, and is what its call is known by."""

    def __init__(self, flow, start, name, calls):
        self.flow, self.start, self.name, self.calls = flow, start, name, calls
        self.number = self.memory = 0
        # Steps are given this, and try to change it.
        self.basket = []
        # Chance differs from one play to the next, so only a call's arguments show it.
        self.luck = None

    def note(self, *what):
        place = {"run": self.name, "number": self.number, "memory": self.memory}
        self.flow.publish(Note(**place, seconds=seconds_at(self.flow.now), what=list(what)))
        self.flow.set(run=self.name, **{f"said {what[0]}": self.number})
        self.number, self.memory = self.number + 1, remember(self.memory, list(what))

    def failed(self, error):
        if isinstance(error, Declined):
            self.note("failed", "as itself", *error.args)
        elif isinstance(error, CallFailed) and error.error_type in ("Declined", "ValueError"):
            self.note("failed", error.error_type, error.message)

    def reply(self, message, **to):
        self.flow.reply(Answer(label=message.label), **to)
        self.note("replied", message.label)

    async def run(self, node, path):
        flow, (kind, options, *parts) = self.flow, node
        parts = [(part, f"{path}/{n}") for n, part in enumerate(parts)]
        match kind:
            case "block":
                for part in parts:
                    await self.run(*part)
            case "try":
                try:
                    await self.run(*parts[0])
                except (CallFailed, Declined, Boom) as error:
                    self.failed(error)
                    fields = getattr(error, "detail", None), type(error.__cause__).__name__
                    self.note("caught", path, type(error).__name__, *fields)
                    for part in parts[1:]:
                        await self.run(*part)
            case "finally":
                try:
                    await self.run(*parts[0])
                finally:
                    for part in parts[1:]:
                        await self.run(*part)
            case "loop":
                items = self.start.tags if options.get("over") == "message" else "12"
                if options.get("over") == "step":
                    items = await flow.step(step, path, self.basket, 0)
                for item in items:
                    await self.run(parts[0][0], f"{path}/{item}")
            case "serve":
                await self.serve(options, parts, path)
            case "raise":
                raise Boom(path, detail=None)
            case "abort":
                raise Abort(path)
            case "restart" if self.start.restart is None:
                again = {"label": f"{self.name} again", "restart": options}
                flow.restart(self.start.model_copy(update=again), **options)
            case "restart":
                pass
            case "changed":
                self.note("changed", flow.changed("change"))
            case "chance":
                self.luck = [flow.random.random(), str(flow.uuid())]
            case _:
                self.given(await self.awaitable(node, path), path, is_gather=kind == "gather")

    async def serve(self, options, parts, path):
        """Take a message, do something, and then answer it or refuse it."""
        if (message := await self.awaitable(["receive", options], path)) is None:
            return
        refusal = options.get("refusal", "raise") if message.bad else None
        if refusal == "raise":
            raise Rejected(message.label)
        self.note("took", message.label)
        if refusal == "crash":
            raise Crash(message.label)
        for part in parts:
            try:
                await self.run(*part)
            except (CallFailed, Declined) as error:
                self.failed(error)
        if refusal == "raise late":
            raise Rejected(message.label)
        if refusal == "reject":
            self.flow.reject(message.label)
            self.note("rejected", message.label)
        else:
            self.reply(message)

    def awaitable(self, node, path):
        """Return one of the flow's own awaits if the node is one, and otherwise a helper."""
        flow, (kind, options, *parts) = self.flow, node
        match kind:
            case "gather" | "first":
                parts = [(part, f"{path}/{n}") for n, part in enumerate(parts)]
                made = (
                    self.run(*e) if "in_helper" in e[0][1] else self.awaitable(*e) for e in parts
                )
                return getattr(flow, kind)(*made)
            case "call":
                name = "slow" if "slow" in options else "quick"
                name = "async" if options.get("if_cancelled") == "interrupt" else name
                return self.call(signature(name, [path], {"luck": self.luck}), options, path)
            case "child":
                return self.call(Start(key=path, label=path, code=parts[0]), options, path)
            case "sleep":
                return flow.sleep(options["seconds"], name="nap")
            case "receive":
                # Nobody writes to a child.
                timeout = options.get("timeout", None if self.start.key == "main" else 2.0713)
                return flow.receive(Pong if "pong" in options else Ping, timeout=timeout)
            case "step":
                return flow.step(step, path, self.basket, options.get("fails_until", 0))
        return self.run(node, path)

    def call(self, target, options, path):
        how, arguments = options.get("undo"), {"path": path, "fails": "undo_fails" in options}
        self.calls[path] = options
        undo = how and signature("undo", kwargs=arguments, immutable=how != "by result")
        attempts = options.get("attempts")
        return self.flow.call(
            target,
            undo=undo,
            timeout=options.get("timeout"),
            if_unknown="undo" if how == "at once if unknown" else None,
            retry=attempts and RetryPolicy(attempts=attempts, delay=0.6007),
            raises=[Declined] if "raises" in options else [],
        )

    def given(self, value, path, *, is_gather=False):
        match value:
            case tuple():
                for n, each in enumerate(value):
                    self.given(each, f"{path}/{n}" if is_gather else path)
            case Ping() | Pong():
                self.note("took", value.label)
                self.reply(value, to=value)
            case dict():
                self.note("got", path, value["path"], value["effect"])
            case set():
                self.note("stepped", path, list(value), list(self.basket))
