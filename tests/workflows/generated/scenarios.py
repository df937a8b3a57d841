"""Making a scenario from a seed, and making a failing one smaller. A scenario is plain JSON.

Its "code" is a tree of nodes, each `[kind, options, *parts]`. Each of its "events" is
`[kind, options]`. An option that is left out has its plainest value.
"""

from random import Random

AWAITS = {"call": 7, "receive": 5, "sleep": 2, "step": 3}
OTHER_LEAVES = {"serve": 4, "raise": 1, "abort": 0.4, "restart": 0.7, "changed": 0.4, "chance": 0.4}
BRANCHES = {"block": 4, "gather": 4, "first": 4, "try": 2, "finally": 4, "loop": 1, "child": 1.5}
EVENTS = {"wait": 12, "send": 9, "start": 3, "retry": 4, "outage": 1.5, "lose": 1, "forget": 1}
EVENTS |= {"pause": 1, "resume": 1, "abort": 1.2, "discard": 1}


def generate(seed):
    dice = Dice(seed)
    code = ["block", {}, *(dice.node(2) for _ in range(dice.randint(1, 3)))]
    scenario = {
        "options": dice.some(
            if_running=(0.75, dice.choice(["queue", "replace", "ignore"])),
            if_untaken=(0.15, "ignore"),
            if_completed=(0.1, "ignore"),
        ),
        "batch": dice.choice([1, 100, 100]),
        "code": ["try", {}, code] if dice.random() < 0.25 else code,
        "events": [
            *(dice.event() for _ in range(dice.choice([0, 0, 2]))),
            ["start", dice.some(ask=(0.3, 0.001))],
            *(dice.event() for _ in range(dice.randint(2, 16))),
        ],
    }
    for _ in range(dice.choice([0, 1, 1, 3])):
        place = dice.randint(1, len(scenario["events"]))
        scenario["events"].insert(place, ["rewind", dice.options("rewind")])
    return scenario


class Dice(Random):
    def kind(self, weights):
        return self.choices(list(weights), list(weights.values()))[0]

    def some(self, **options):
        """Keep each `name=(chance, value)` by that chance."""
        return {name: value for name, (chance, value) in options.items() if self.random() < chance}

    def seconds(self, most):
        """They are uneven, so that unrelated things do not fall due together."""
        return round(self.uniform(0.1, most), 4)

    def node(self, depth):
        if not depth or self.random() < 0.25:
            kind = self.kind(AWAITS | OTHER_LEAVES)
            between = [self.kind({"call": 2, "sleep": 1, "step": 1})] * self.randint(0, 1)
            parts = [[each, self.options(each)] for each in between if kind == "serve"]
        else:
            kind = self.kind(BRANCHES)
            count = 1 if kind in ("loop", "child") else self.randint(2, 3)
            parts = [self.node(depth - (self.random() < 0.8)) for _ in range(count)]
        return [kind, self.options(kind), *parts]

    def event(self):
        return [kind := self.kind(EVENTS), self.options(kind)]

    def options(self, kind):
        some, seconds, choice = self.some, self.seconds, self.choice
        ask = 0.4, choice([0.001, 0.001, seconds(5)])
        match kind:
            case "call" | "child":
                of_a_task = some(
                    attempts=(0.35, choice([2, 3])),
                    raises=(0.3, True),
                    declines=(0.3, True),
                    if_cancelled=(0.5, choice(["give up", "interrupt"])),
                )
                return (of_a_task if kind == "call" else {}) | some(
                    undo=(0.8, choice(["by result", "by name", "at once if unknown"])),
                    timeout=(0.3, seconds(6)),
                    slow=(0.35, True),
                    failures=(0.3, choice([1, 1, 2, 99])),
                    undo_fails=(0.1, True),
                    in_helper=(0.3, True),
                )
            case "receive" | "serve":
                late = choice(["raise late", "reject", "crash"])
                return some(timeout=(0.5, seconds(9)), pong=(0.3, True), refusal=(0.5, late))
            case "step":
                return some(fails_until=(0.35, choice([seconds(12), 1e9])), in_helper=(0.3, True))
            case "sleep" | "wait" | "outage":
                return {"seconds": seconds(6)}
            case "restart":
                return some(keep_undos=(0.85, choice([True, False])))
            case "loop":
                return some(over=(0.7, choice(["message", "step"])))
            case "send":
                return some(pong=(0.3, True), bad=(0.25, True), ask=ask, expires=(0.2, seconds(9)))
            case "start":
                return some(different=(0.6, True), ask=ask)
            case "lose":
                return {"task": choice(["quick", "quick", "slow", "undo"])}
            case "retry":
                return some(force=(0.6, True))
            case "rewind":
                return some(back=(0.7, choice([2, 3, 9])), keep=(0.2, True), child=(0.15, True))
            case "pause" | "abort":
                return some(child=(0.3, True))
        return {}


def shrink(scenario, fails):
    """Return a scenario that still fails, from which no one thing can be taken."""
    tried = 0
    while True:
        # Those that were tried last time seldom work now, so they come last.
        candidates = list(enumerate(_smaller(scenario)))
        found = (each for each in candidates[tried:] + candidates[:tried] if fails(each[1]))
        if (smaller := next(found, None)) is None:
            return scenario
        tried, scenario = smaller


def _smaller(scenario):
    events = scenario["events"]
    yield from (scenario | {"code": each} for each in _smaller_nodes(scenario["code"]))
    for n, event in reversed(list(enumerate(events))):
        for instead in [[], *([each] for each in _smaller_nodes(event))]:
            yield scenario | {"events": events[:n] + instead + events[n + 1 :]}
    yield from (scenario | {"options": each} for each in _fewer(scenario["options"]))


def _smaller_nodes(node):
    kind, options, *parts = node
    yield from parts
    for n in range(len(parts)) if len(parts) > 1 or kind == "serve" else ():
        yield [kind, options, *parts[:n], *parts[n + 1 :]]
    for n, part in enumerate(parts):
        yield from ([kind, options, *parts[:n], e, *parts[n + 1 :]] for e in _smaller_nodes(part))
    yield from ([kind, each, *parts] for each in _fewer(options))


def _fewer(options):
    for name in sorted(options.keys() - {"seconds", "task"}):
        yield {k: v for k, v in options.items() if k != name}
