"""What must hold after any play. It knows the rules and the public API, but not the engine."""

from collections import Counter, defaultdict
from itertools import zip_longest

from tests.workflows.generated.playing import Play
from tests.workflows.generated.script import Start, remember

REPLAY, MESSAGES, UNDOS, TASKS, ENDINGS = "rule 1", "rule 2", "rule 3", "tasks", "endings"
HANDLES = "handles"
# The only errors that a scenario's code can cause.
CAUGHT_BY_TRY = ("Boom", "CallFailed", "Declined")
ADVICE = ("Rejected was raised too late", "flow.restart would drop the undo", "It cannot go back")
EXPECTED = (*CAUGHT_BY_TRY, *ADVICE, "Crash")


def violations(scenario, **options):
    """Play it warm and cold. Returns each broken rule, with what broke it."""
    warm, cold = Play(scenario, **options), Play(scenario, cold=True)
    return [
        *Model(warm).check(),
        *Model(cold).check(),
        *differences(warm.history(), cold.history()),
    ]


def differences(history, other):
    pairs = (pair for pair in zip_longest(history, other) if pair[0] != pair[1])
    return [(REPLAY, "One play has {}, and another {}.".format(*pair)) for pair in pairs][:1]


class Model:
    def __init__(self, play):
        self.play, self.options = play, play.scenario["options"]
        endings = (each for each in play.journal if each.event in ("completed", "aborted"))
        self.endings = {each.saga_id: each.event for each in endings}
        # By run: the notes that stand. A retry or a rewind takes back those after its await.
        self.notes = defaultdict(list)
        # The runs that were retried after their last note, which may have taken some back.
        self.unsure = set()

    def check(self):
        checks = {REPLAY: self.replay, MESSAGES: self.messages, UNDOS: self.undos}
        checks |= {TASKS: self.tasks, ENDINGS: self.ends, HANDLES: self.handles}
        for rule, check in checks.items():
            yield from ((rule, problem) for problem in check())

    def noted(self, kind):
        for run, notes in self.notes.items():
            yield from ((run, *each.what[1:]) for each in notes if each.what[0] == kind)

    # Rule 1: a replay is exact

    def replay(self):
        """The code remembers just what it has published, and is given only its own results."""
        retries = defaultdict(set)
        for key, count in self.play.retries:
            retries[count].update(n for n, run in self.play.runs.items() if run["key"] == key)
        for count, note in enumerate(self.play.notes):
            self.unsure |= retries[count]
            notes, memory = self.notes[note.run], 0
            if note.run in self.unsure:
                del notes[note.number :]
                self.unsure.remove(note.run)
            for each in notes:
                memory = remember(memory, each.what)
            if (note.number, note.memory) != (len(notes), memory):
                yield f"The code's memory differs from its earlier notes, at {note!r}."
            notes.append(note)
        self.unsure |= retries[len(self.play.notes)]
        for _, path, called, _ in self.noted("got"):
            if not f"{called}/".startswith(f"{path}/"):
                yield f"{path} was given the result of {called}."
        for _, path, _, basket in self.noted("stepped"):
            if basket:
                yield f"A step changed the workflow's own list, as {path} saw."
        for path, count in Counter(each.path for each in self.play.steps).items():
            if count > 1 and not self.play.retries:
                yield f"The step {path} committed {count} times."
        yield from (f"{e.path} raised, and yet committed." for e in self.play.steps if e.fails)

    # Rule 2: no message vanishes

    def messages(self):
        """Each message has one fate, which the rules allow, and its asker is told of that one."""
        for id, message in self.play.sent.items():
            fates = self.fates(id, message)
            sure = [(fate, run) for fate, run in fates if run not in self.unsure]
            if not fates or len(sure) > 1:
                yield f"The fates of {id}, {message!r}, are {fates}."
                continue
            fate, run = (sure or fates)[0]
            if not self.is_allowed(fate, id, message):
                yield f"{id}, {message!r}, must not be {fate}."
            if id in self.play.answers:
                yield from self.answer(id, message, fate, run)
        for each in self.play.journal:
            blamed = (each.error or "").partition("Crash: ")[2] if each.event == "parked" else ""
            if blamed and each.message_id != blamed and not each.type.endswith("WorkflowFailed"):
                yield f"{blamed} crashed the code, and {each.type} {each.message_id} was listed."

    def fates(self, id, message):
        """Return what became of a message, each time with the run that took it, if one did."""
        play, is_start = self.play, isinstance(message, Start)
        journal = [each for each in play.journal if each.message_id == id]
        events = {"late", "ignored", "untaken", "duplicate", "rejected", "expired", "discarded"}
        began = (run for (run,) in self.noted("began") if play.runs[run]["restart"] is None)
        fates = [
            *(("taken", run) for run, label in self.noted("took") if label == id and not is_start),
            *(("taken", run) for run in began if play.runs[run]["message"] == id),
            *(("listed", None) for each in play.failed if each.id == id),
            *(("withdrawn", None) for _ in "." if play.first_answers.get(id) == ["withdrawn"]),
        ]
        # flow.reject answers a message that the code has taken.
        answered = any(note.what == ["rejected", id] for note in play.notes)
        events -= {"rejected"} if answered else set()
        fates += [(each.event, None) for each in journal if each.event in events]
        failed_first = any(e.event == "parked" and e.saga_id in self.endings for e in journal)
        if is_start and not fates and (id in play.forestalled or failed_first):
            return [("aborted before its first turn", None)]
        return fates

    def is_allowed(self, fate, id, message):
        is_start, was_accepted = isinstance(message, Start), id in self.play.accepted
        if_running, if_completed = map(self.options.get, ("if_running", "if_completed"))
        match fate:
            case "late" | "ignored" if is_start:
                return if_running == "ignore" or (if_completed == "ignore" and not was_accepted)
            case "late" | "ignored":
                return not was_accepted
            case "untaken":
                return self.options.get("if_untaken") == "ignore" and not is_start
            case "rejected":
                return not is_start and message.bad
            case "expired":
                return bool(self.play.expiries.get(id))
            case "duplicate":
                return self.is_duplicate(id, message)
        return True

    def is_duplicate(self, id, message):
        """It equals the start of the run that it joined, and has overtaken no queued start."""
        journal, runs = self.play.journal, self.play.runs.values()
        [joined] = (e for e in journal if (e.message_id, e.event) == (id, "duplicate"))
        earlier = (e for e in journal if e.saga_id == joined.saga_id and e.seq < joined.seq)
        is_equal = (message.label, joined.saga_id) in {(e["label"], e["saga"]) for e in runs}
        return is_equal and not any(each.event == "queued" for each in earlier)

    def answer(self, id, message, fate, run):
        first, last, label = self.play.first_answers[id], self.play.answers[id], message.label
        # An answer that was given stays given, even if a retry then takes the note back.
        said = [
            e.what[0] for e in self.play.notes if e.what[1:] == [label] and run in (None, e.run)
        ]
        if "replied" in said and (fate == "taken" or not isinstance(message, Start)):
            right = [["answer", label]]
        elif "rejected" in (fate, *said):
            right = [["rejected", label]]
        elif fate == "duplicate":
            right = [["failed"], *[["answer", label]] * ("replied" in said)]
        else:
            right = [["withdrawn" if fate == "withdrawn" else "failed"]]
        # A failed workflow goes on if it is retried, or if a call that timed out succeeds.
        went_on = self.play.retries or any(
            "no outcome" in (e.error or "") for e in self.play.journal
        )
        may_change = first == ["waiting"] or (first == ["failed"] and went_on)
        if last not in right or not (first == last or may_change):
            yield f"{id} was {fate}, and its asker was told {first}, then {last}, not {right}."

    # Rule 3: whatever may have had its effect is undone or listed

    def undos(self):
        """The operator has run the listed undos, so the effects that stand are the wanted ones."""
        play = self.play
        wanted = {effect for run, _, _, effect in self.noted("got") if self.keeps_effects(run)}
        children = (
            {"path": play.runs[run]["key"], "effect": run, "seconds": notes[-1].seconds}
            for run, notes in self.notes.items()
            if notes[-1].what == ["ended", "returned"] and self.has_completed(run)
        )
        undoable = {path for path, options in play.calls.items() if "undo" in options}
        for effect in (each for each in (*play.effects, *children) if each["path"] in undoable):
            undos = [
                each
                for each in play.undos
                if each["path"] == effect["path"] and each["effect"] in (None, effect["effect"])
                if each["seconds"] > effect["seconds"]
            ]
            if effect["effect"] not in wanted and not undos and effect["path"] not in play.spared:
                yield f"Nothing wants {effect}, and it is neither undone nor listed."
            if effect["effect"] in wanted and not all(each["is_chosen"] for each in undos):
                yield f"The code relies on {effect}, but it was undone by {undos}."
        # An undo that timed out is listed, and may run again though it had its effect.
        any_listed = any("The undo" in (each.error or "") for each in play.journal)
        for effect, count in Counter(each["effect"] for each in play.undos).items():
            if effect and count > 1 and not any_listed:
                yield f"{effect} was undone {count} times."

    def has_completed(self, run):
        return self.endings.get(self.play.runs[run]["saga"]) == "completed"

    def keeps_effects(self, run):
        after = next((e for (e,) in self.noted("began") if e.startswith(f"{run} again#")), None)
        if after is None:
            return self.has_completed(run)
        drops_undos = self.play.runs[after]["restart"] == {"keep_undos": False}
        return drops_undos or self.keeps_effects(after)

    # Retrying and cancelling tasks

    def tasks(self):
        """A task runs again only as its policy says, and the code gets its last error."""
        by_id = defaultdict(list)
        for each in self.play.attempts:
            by_id[each["id"]].append(each)
        for *earlier, last in by_id.values():
            options = self.play.calls[path := last["path"]]
            if len(earlier) >= options.get("attempts", 1):
                yield f"{path} had {len(earlier) + 1} attempts."
            for each in earlier:
                is_listed = each["outcome"] == "Declined" and "raises" in options
                if each["outcome"] == "returned" or each["was_cancelled"] or is_listed:
                    yield f"{path} ran again after {each}."
        for _, kind, path in self.noted("failed"):
            options = self.play.calls[path]
            if kind != "ValueError" and (kind == "as itself") != ("raises" in options):
                yield f"{path}, with {options}, failed with {kind}."
            count = sum(each["path"] == path for each in self.play.attempts)
            if kind != "as itself" and count < options.get("attempts", 1) and not self.play.retries:
                yield f"{path} failed after only {count} attempts."

    # How a run ends

    def ends(self):
        """Every instance ends, as its code or the operator said, with no error of the engine's."""
        play = self.play
        yield from (f"{each.key} is left {each.status}." for each in play.instances)
        catches_all = play.scenario["code"][0] == "try" and len(play.scenario["code"]) == 3
        for entry in (each for each in play.journal if each.event == "failed"):
            if not any(each in entry.error for each in EXPECTED):
                yield f"{entry.key} failed with {entry.error}."
        for entry in (each for each in play.journal if each.event == "parked"):
            is_error = entry.error.split(":")[0].rpartition(".")[2].isidentifier()
            if is_error and not any(each in entry.error for each in EXPECTED):
                yield f"{entry.key} failed with {entry.error}."
            if catches_all and entry.key == "main" and any(e in entry.error for e in CAUGHT_BY_TRY):
                yield f"The code catches {entry.error}, and yet it was listed."
        for saga in play.aborted:
            if self.endings.get(saga) != "aborted":
                yield f"An instance that was aborted is {self.endings.get(saga)}."
        ended = {play.runs[run]["saga"]: how for run, how in self.noted("ended")}
        excused = {e.saga_id for e in play.journal if e.event in ("no clean-up", "aborting")}
        for saga in {play.runs[run]["saga"] for (run,) in self.noted("began")} - excused:
            if (self.endings.get(saga) == "completed") != (ended.get(saga) == "returned"):
                yield f"The code ended by {ended.get(saga)}, as {self.endings.get(saga)}."

    # Handles

    def handles(self):
        """Each handle gives the end, result and fields of its own run, or says that it had none."""
        play = self.play
        for id, told in play.outcomes.items():
            its = (e for e in play.journal if e.message_id == id and e.saga_id in self.endings)
            sagas = [e.saga_id for e in its if e.event in ("started", "duplicate")]
            [(fate, _), *_] = self.fates(id, play.sent[id]) or [(None, None)]
            if fate == "aborted before its first turn":
                right = "aborted"
            else:
                right = self.endings[sagas[-1]] if fate in ("taken", "duplicate") else "failed"
            if told["status"] != right:
                yield f"{id} was {fate}, and its handle says {told}, not {right}."
            if (run := told.get("run")) and play.runs[run]["saga"] not in sagas:
                yield f"The handle of {id} has the fields of {run}."
            if right == "completed" and told["result"] != {"path": "main", "effect": run}:
                yield f"The handle of {id} has another run's result: {told}."
            if run and run not in self.unsure and play.runs[run]["restart"] is None:
                said = {f"said {each.what[0]}": each.number for each in self.notes[run]}
                if said != {name: told[name] for name in told if name.startswith("said")}:
                    yield f"The fields of {id} are {told}, though its notes are {said}."
