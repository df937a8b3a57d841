"""Checking and addressing what a caller or a handler sends, and turning it into effects."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from datetime import tzinfo
from functools import partial

from celery_sagas.api import codec, keys
from celery_sagas.api.addresses import ReplyTo, ReportTo
from celery_sagas.api.calls import RetryPolicy, stored_policy
from celery_sagas.api.errors import InvalidArgument, suggestion
from celery_sagas.api.handle import SendOptions
from celery_sagas.api.ids import new_id
from celery_sagas.api.kinds import Kind
from celery_sagas.api.limits import check_endpoint, check_headers, check_name, check_size
from celery_sagas.api.message import Message, check_message
from celery_sagas.api.scopes import Headers, Signature
from celery_sagas.api.times import When
from celery_sagas.api.unique import Unique
from celery_sagas.engine import asks, lanes, reports
from celery_sagas.engine import unique as unique_tasks
from celery_sagas.engine.draft import Draft
from celery_sagas.engine.effects import Effect, Post, Publish, Sent, SetStart
from celery_sagas.engine.inline import note_not_inline
from celery_sagas.engine.meta import Ask, MessageMeta, Place, TaskMeta
from celery_sagas.engine.ports import NothingPublished, Setup
from celery_sagas.engine.rows import Address, MessageRow, TaskRow, but
from celery_sagas.engine.task_context import context_in

# How the stored form of a called message begins. That of a signature never does.
_CHILD = b'{"child":'


def is_child(captured: bytes) -> bool:
    return captured.startswith(_CHILD)


def as_message(row: TaskRow) -> MessageRow:
    """Return the message that starts a child saga, or a limited workflow, at this endpoint."""
    own = row.meta
    meta = MessageMeta(own.reply_to or {}, own.parent, own.ask, expires=own.expires)
    message = MessageRow(row.message_id, "message", row.type, row.body, row.headers, meta)
    if own.ask:
        message.kind, message.routed = "share", True
        message.saga_type, message.key = own.ask["starts"]
    return message


def as_job(start: MessageRow, place: Place, rank: int = 0) -> TaskRow:
    """Return the job in which a workflow's start waits for a place."""
    assert start.meta.ask
    ask: Ask = {**start.meta.ask, "place": place, "job": new_id()}
    meta = TaskMeta(reply_to=start.meta.reply_to, ask=ask, expires=start.meta.expires)
    job = TaskRow(start.message_id, "message", start.type, None, start.body, start.headers, meta)
    return but(_placed(job, place), id=ask["job"], limit_rank=rank).caused_by(start.address)


def _placed(row: TaskRow, place: Place) -> TaskRow:
    return but(row, limit_name=place["limit"], share=place["share"]) if place else row


def _schedule(key: str, row: TaskRow, due: When | None, draft: Draft) -> str:
    old = draft.scheduled[key] if key in draft.scheduled else draft.reader.lock_scheduled(key)
    draft.add(Publish(but(row, version=old.version + 1) if old else row, due))
    return row.message_id


def passed_on(setup: Setup, cause: Mapping[str, str]) -> dict[str, str]:
    names = setup.settings.propagate_headers
    headers = {name: cause[name] for name in names if name in cause} | context_in(cause)
    for stamp in setup.registry.header_stamps:
        stamp(headers)
    return headers


class Sender:
    """Checks the messages, tasks and calls that are sent, and passes their effects to ``add``."""

    def __init__(
        self,
        setup: Setup,
        add: Callable[[Effect], None],
        cause: Mapping[str, str] | None = None,
        origin: ReplyTo | None = None,
        in_draft: Callable[[Callable[[Draft], str]], str] | None = None,
    ) -> None:
        """``cause`` holds the headers of the message being handled, and is None outside one.

        ``in_draft`` does work in the sender's transaction, for a task that depends on stored ones.
        """
        self._in_draft = in_draft
        self._setup = setup
        self._settings = setup.settings
        self._here = setup.settings.endpoint
        self._add = add
        self._cause = cause
        self._origin: ReplyTo = origin or {}
        self._own_context: dict[str, str] | None = None

    def headers(self, given: Headers) -> dict[str, str]:
        """The given headers, and those that pass from message to message."""
        headers = passed_on(self._setup, self._cause or {})
        return headers if given is None else check_headers(headers | check_headers(given))

    def send(
        self,
        message: Message,
        to: str | None,
        due: When | None,
        headers: Headers,
        message_id: str | None = None,
        expires: When | None = None,
    ) -> str:
        names, body = self.encode(message)
        sent = self._sent(names, body, headers, (self.destination(names, to),), message_id)
        return self._post(sent, "message", message, due, expires, once=message_id is not None)

    def send_to(
        self,
        saga: Address,
        message: Message,
        options: SendOptions,
        *,
        saga_id: str | None = None,
        start_id: str | None = None,
        ask: Ask | None = None,
    ) -> str:
        """Send to one saga of this endpoint, to one run of it, or to the run that a start leads to.

        A start has a handle's ask.
        """
        names, body = self.encode(message)
        sent = self._sent(names, body, options.headers, (self._here,), options.id)
        meta = MessageMeta(self._origin, ask=ask, is_direct=ask is None, for_start=start_id)
        row = MessageRow(sent.message_id, "share", sent.type, body, sent.headers, meta)
        row.saga_type, row.key, row.saga_id, row.routed = *saga, saga_id, True
        place = self.place(options.limit, options.share)
        if ask:
            self._add(SetStart(asks.new_start(ask)))
        if place:
            job = as_job(row, place, self._setup.tasks.rank(options.priority))
            self._add(Publish(job, options.due, options.expires))
        else:
            self._add(Post(row, options.due, options.expires, not ask and options.id is not None))
        self._add(sent)
        return sent.message_id

    def send_many(
        self,
        messages: Sequence[Message],
        to: str | None,
        due: When | None,
        headers: Headers,
        ids: Sequence[str | None],
        expires: When | None = None,
    ) -> list[str]:
        """Send the messages and return their ids. All are checked before any is added."""
        checked = []
        for message, given in zip(messages, ids, strict=True):
            names, body = self.encode(message)
            checked.append(self._sent(names, body, headers, (self.destination(names, to),), given))
        return [
            self._post(sent, "message", message, due, expires, once=given is not None)
            for sent, message, given in zip(checked, messages, ids, strict=True)
        ]

    def publish(
        self,
        message: Message,
        due: When | None,
        headers: Headers,
        message_id: str | None = None,
        expires: When | None = None,
    ) -> str:
        names, body = self.encode(message)
        endpoints, kind = self._audience(names, bool(self._setup.registry.receivers(type(message))))
        sent = self._sent(names, body, headers, endpoints, message_id)
        return self._post(sent, kind, message, due, expires, once=message_id is not None)

    def publish_encoded(
        self, names: tuple[str, ...], body: bytes, wanted_here: bool, headers: Headers
    ) -> None:
        endpoints, kind = self._audience(names, wanted_here)
        self._post(self._sent(names, body, headers, endpoints, None), kind)

    def reply(
        self, message: Message, to: ReplyTo | None, due: When | None, headers: Headers
    ) -> str:
        names, body = self.encode(message)
        if to is None:
            raise InvalidArgument(
                f"{names[0]} cannot be sent as a reply: the sender has no endpoint to receive "
                "one. Use send or publish."
            )
        sent = self._sent(names, body, headers, (to.get("endpoint", self._here),), None)
        saga = to.copy()
        saga.pop("endpoint", None)
        return self._post(sent, "reply" if saga else "message", due=due, saga=saga)

    def destination(self, names: tuple[str, ...], to: str | None = None) -> str:
        routes = self._settings.endpoints_for(names) if to is None else (check_endpoint(to),)
        if len(routes) > 1:
            raise InvalidArgument(
                f"sagas_routes lists {len(routes)} endpoints for {names[0]}, but send has one "
                "destination. Use publish, or choose one with to=."
            )
        return routes[0] if routes else self._here

    # Tasks and calls

    def enqueue(
        self,
        signature: Signature,
        due: When | None = None,
        key: str | None = None,
        limit: str | None = None,
        share: object = None,
        retry: RetryPolicy | None = None,
        unique: Unique | None = None,
    ) -> str:
        if key is not None:
            check_name("A schedule's key", key)
        place = self.place(limit, share)
        meta = TaskMeta(retry=None if retry is None else stored_policy(retry))
        captured, headers, job_id = self.capture(signature), self.headers(None), new_id()
        try:
            task = self._setup.tasks.prepare(captured, headers, job_id)
        except NothingPublished as dropped:
            return dropped.task_id
        if due is not None and task.due is not None:
            raise InvalidArgument(
                f"{task.name} has a countdown or eta, and at= or delay= was given too. Keep one."
            )
        if unique and unique.debounce is not None and task.due is not None:
            raise InvalidArgument(
                f"{task.name} has a countdown or eta, and debounce= was given too. Keep one."
            )
        row = TaskRow(task.id, "task", task.name, None, task.body, headers, meta, key, job_id)
        row, due = self.owned(_placed(row, place)), task.due if due is None else due
        if unique:
            work = partial(unique_tasks.enqueue, row, due, unique)
        elif key is not None:
            work = partial(_schedule, key, row, due)
        else:
            self._add(Publish(row, due))
            return task.id
        assert self._in_draft is not None
        return self._in_draft(work)

    def app_zone(self) -> tzinfo:
        return self._setup.tasks.zone()

    def owned(self, row: TaskRow) -> TaskRow:
        """Mark the row as caused by the saga that is sending, if one is."""
        return row.caused_by(Address.of(self._origin))

    def place(self, limit: str | None, share: object) -> Place:
        """Check a task's ``limit`` and ``share``."""
        if limit is None:
            if share is not None:
                raise InvalidArgument("share= divides a limit, so it needs limit= too.")
            return {}
        if not isinstance(limit, str) or limit not in self._settings.limits:
            guess = suggestion(str(limit), self._settings.limits)
            raise InvalidArgument(f"sagas_limits has no limit named {limit!r:.100}.{guess}")
        text = "" if share is None else keys.key_part(share)
        return {"limit": limit, "share": check_name("share", text)}

    def capture(self, signature: Signature, *, called: bool = False) -> bytes:
        captured = self._setup.tasks.capture(signature, called=called)
        check_size("The task's signature", len(captured), self._settings.max_bytes)
        return captured

    def capture_called(self, target: Signature | Message, *, is_undo: bool = False) -> bytes:
        if not isinstance(target, Message):
            start = self._setup.tasks.child_in(target, self._setup.registry, is_undo=is_undo)
            if start is None:
                return self.capture(target, called=True)
            target = start
        names, body = self.encode(target)
        endpoint = self.destination(names)
        if endpoint == self._here and (problem := self._setup.registry.why_no_child(type(target))):
            raise InvalidArgument(problem)
        text = codec.as_text(body)
        return codec.plain_json({"child": names[0], "endpoint": endpoint, "body": text})

    def undo_headers(self, called: bytes, headers: dict[str, str]) -> dict[str, str]:
        """Return a call's headers for its undo, with those of the call's own signature on top."""
        tasks = self._setup.tasks
        if is_child(called) or not (own := tasks.own_headers(called)):
            return headers
        if not context_in(headers):
            # Any context keeps out what the worker's hooks say, which this saga's tasks rely on.
            headers = tasks.context(headers) | headers
        propagated = {k: str(v) for k, v in own.items() if k in self._settings.propagate_headers}
        return headers | propagated | tasks.as_context(own)

    def name_of(self, captured: bytes) -> str:
        if is_child(captured):
            return str(codec.parse("The call", captured)["child"])
        return self._setup.tasks.name(captured)

    def post_called(
        self,
        captured: bytes,
        headers: dict[str, str],
        address: ReportTo,
        place: Place,
        argument: bytes | None = None,
        *,
        is_in_doubt: bool = False,
        is_inline: bool = False,
        holder: str | None = None,
    ) -> tuple[str, str | None]:
        """Send what must report to the address. Returns its id, and that of its job.

        It ``is_in_doubt`` if an earlier run of the call may have had its effect. ``holder`` is
        the job that holds a place for the calling saga, or for its nearest ancestor.
        """
        job_id, due = new_id(), None
        followed: ReportTo = {**address, "job": job_id}
        if place:
            followed["limit"] = place["limit"]
        elif holder:
            followed["holder"] = holder
        if not is_child(captured):
            try:
                task = self._setup.tasks.prepare(captured, headers, address["task_id"], argument)
            except NothingPublished as dropped:
                self._add(reports.failure(address | {"task_id": dropped.task_id}, str(dropped)))
                return dropped.task_id, None
            meta = TaskMeta(report_to={**followed, "task_id": task.id}, has_unknown_run=is_in_doubt)
            row = TaskRow(task.id, "task", task.name, None, task.body, headers, meta)
            row.is_in_doubt, due = is_in_doubt, task.due
            if is_inline and (place or due):
                note_not_inline(task.name, "it has a limit=" if place else "it has an ETA")
            elif is_inline and self._setup.runs_inline:
                row.state = "ready"
        elif place:
            row = self._child(captured, headers, followed)
        else:
            row = self._child(captured, headers, address)
            if holder and row.kind == "message":
                row.meta = replace(row.meta, parent={**address, "holder": holder})
            self._add(Post(as_message(row)) if row.kind == "message" else Publish(self.owned(row)))
            return row.message_id, None
        row = but(_placed(row, place), id=job_id, call_id=address["call"])
        row.holder_id = holder if place else None
        self._add(Publish(self.owned(row), due))
        return row.message_id, job_id

    def _child(self, captured: bytes, headers: dict[str, str], parent: ReportTo) -> TaskRow:
        stored = codec.parse("The call", captured)
        name, endpoint = stored["child"], stored["endpoint"]
        body = codec.as_bytes(stored["body"])
        self._add(Sent(parent["task_id"], name, body, headers, (endpoint,)))
        if endpoint == self._here:
            meta = TaskMeta(reply_to=self._origin, parent=parent)
            return TaskRow(parent["task_id"], "message", name, None, body, headers, meta)
        meta = TaskMeta(reply_to={"endpoint": self._here, **self._origin}, parent=parent)
        return TaskRow(parent["task_id"], "envelope", name, endpoint, body, headers, meta)

    def encode(self, message: Message) -> tuple[tuple[str, ...], bytes]:
        check_message(message)
        return message.__stored_names__, codec.dump(message, self._settings.max_bytes)

    def _audience(self, names: tuple[str, ...], wanted_here: bool) -> tuple[tuple[str, ...], Kind]:
        endpoints = self._settings.endpoints_for(names)
        wanted_here = wanted_here or self._here in endpoints
        # A web process may not have imported the receivers, so only a worker can rule them out.
        if wanted_here or self._cause is None:
            endpoints = tuple(dict.fromkeys((self._here, *endpoints)))
        return endpoints, "message" if wanted_here else "event"

    def _sent(
        self,
        names: tuple[str, ...],
        body: bytes,
        headers: Headers,
        endpoints: tuple[str, ...],
        message_id: str | None,
    ) -> Sent:
        message_id = new_id() if message_id is None else check_name("message_id", message_id)
        return Sent(message_id, names[0], body, self._with_context(headers), endpoints)

    def _with_context(self, given: Headers) -> dict[str, str]:
        """Return a message's headers. It has the caller's context, unless it inherits one."""
        headers = self.headers(given)
        if context_in(self._cause or {}):
            return headers
        if self._own_context is None:
            # The trace is left out, since it is stamped afresh at each step.
            self._own_context = self._setup.tasks.context(passed_on(self._setup, {}))
        return check_headers(self._own_context | headers) if self._own_context else headers

    def _post(
        self,
        sent: Sent,
        kind: Kind,
        message: Message | None = None,
        due: When | None = None,
        expires: When | None = None,
        *,
        once: bool = False,
        saga: ReplyTo | None = None,
    ) -> str:
        message_id, name, body, headers = sent.message_id, sent.type, sent.body, sent.headers
        for endpoint in sent.endpoints:
            if endpoint == self._here:
                row = MessageRow(message_id, kind, name, body, headers, MessageMeta(self._origin))
                if saga:
                    row.saga_type, row.key = saga["saga_type"], saga["key"]
                    row.saga_id, row.routed = saga["saga_id"], True
                # A delayed message may outlive this routing.
                if message is not None and due is None:
                    row.lane, row.key_hash = lanes.hint(self._setup.registry, message, headers)
                self._add(Post(row, due, expires, once))
            else:
                meta = TaskMeta(
                    reply_to={"endpoint": self._here, **self._origin}, saga=saga or None
                )
                envelope = TaskRow(message_id, "envelope", name, endpoint, body, headers, meta)
                self._add(Publish(self.owned(envelope), due, expires))
        self._add(sent)
        return message_id
