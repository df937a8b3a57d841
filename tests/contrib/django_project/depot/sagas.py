import time
from contextlib import suppress
from datetime import datetime
from functools import partial

import sqlalchemy as sa
from celery import shared_task
from django.db import IntegrityError, connection, connections, transaction

from celery_sagas import Context, Flow, Message, Saga, on_timeout, starts, workflow
from celery_sagas.contrib.django import sagas
from tests.contrib.django_project.depot.models import Entry, Label

hooks = []
attempts = []


class Opened(Message):
    number: str
    due: datetime


class Expired(Message):
    pass


class Parcel(Saga, key="number"):
    number: str

    @starts
    def opened(self, message: Opened, ctx: Context) -> None:
        Entry.objects.create(text=f"opened {self.number}")
        transaction.on_commit(partial(hooks.append, self.number))
        ctx.request_timeout(Expired(), at=message.due)

    @on_timeout
    def expired(self, timeout: Expired, ctx: Context) -> None:
        Entry.objects.create(text=f"expired {self.number}")
        ctx.complete()


class Write(Message):
    text: str
    then: str = ""


def fail():
    raise RuntimeError("on purpose")


def session_id():
    postgresql = connection.vendor == "postgresql"
    with connection.cursor() as cursor:
        cursor.execute("SELECT pg_backend_pid()" if postgresql else "SELECT connection_id()")
        return cursor.fetchone()[0]


def cut_connection():
    """End this thread's session from the server's side."""
    postgresql, session = connection.vendor == "postgresql", session_id()
    second = connections.create_connection("default")
    with second.cursor() as cursor:
        cursor.execute(
            f"SELECT pg_terminate_backend({session}, 20000)" if postgresql else f"KILL {session}"
        )
    second.close()


ENDINGS = {
    "commit": transaction.commit,
    "close": lambda: connection.close(),
    "driver": lambda: connection.connection.commit(),
    "COMMIT": lambda: connection.cursor().execute("COMMIT"),
    "ROLLBACK": lambda: connection.cursor().execute("ROLLBACK"),
}


@sagas.handler
def write(message: Write, ctx: Context) -> None:
    attempts.append(message.text)
    Entry.objects.create(text=message.text)
    if message.then == "bad hook":
        transaction.on_commit(partial(fail))
    transaction.on_commit(partial(hooks.append, message.text))
    if message.then == "raise":
        sagas.send(Write(text="sent by a failure"))
        fail()
    if message.then == "swallow":
        with suppress(IntegrityError):
            Entry.objects.create(text=message.text)
    if message.then == "savepoint":
        with suppress(IntegrityError), transaction.atomic():
            Entry.objects.create(text=message.text)
    if message.then == "undone":
        with suppress(RuntimeError), transaction.atomic():
            ctx.send(Write(text="by ctx"))
            sagas.send(Write(text="by sagas"))
            fail()
        with transaction.atomic():
            ctx.send(Write(text="kept"))
    if message.then in ENDINGS:
        ENDINGS[message.then]()
    if message.then == "roll back, then write":
        with suppress(Exception):
            connection.connection.rollback()
        Entry.objects.create(text="after the end")
        ENDINGS["COMMIT"]()
    if message.then == "stuck in SQL":
        connection.cursor().execute("SELECT pg_sleep(600)")
    if message.then == "session":
        insert = sa.text("INSERT INTO depot_entry (text) VALUES (:text)")
        with suppress(sa.exc.IntegrityError), ctx.session.begin_nested():
            ctx.session.execute(insert, {"text": message.text})
        ctx.session.execute(insert, {"text": "100% by session"})
    if message.then == "disconnect" and attempts.count(message.text) == 1:
        cut_connection()
        Entry.objects.create(text="never")


class NoteSession(Message):
    number: int


@sagas.handler
def note_session(message: NoteSession, ctx: Context) -> None:
    Entry.objects.create(text=f"{message.number} {session_id()}")


@shared_task(name="depot.note_session")
def note_a_tasks_session():
    Entry.objects.create(text=f"task {session_id()}")


@shared_task(name="depot.hold_a_connection")
def hold_a_connection(lock: int):
    """Wait in SQL for as long as the test has this lock."""
    with connection.cursor() as cursor:
        cursor.execute("SELECT pg_advisory_xact_lock_shared(%s)", [lock])


class Weigh(Message):
    number: str
    # The alias that the workflow's own code reads, if any.
    directly: str = ""


class Weighed(Message):
    entries: int


def weigh(ctx: Context, text: str) -> int:
    Entry.objects.create(text=text)
    transaction.on_commit(partial(hooks.append, text))
    if text == "twice":
        Entry.objects.create(text=text)
    return Entry.objects.count()


@sagas.workflow(key="number")
async def weighing(flow: Flow, message: Weigh) -> None:
    if message.directly:
        Entry.objects.using(message.directly).count()
    with suppress(IntegrityError):
        await flow.step(weigh, "twice")
    await flow.sleep(1)
    flow.reply(Weighed(entries=await flow.step(weigh, "once")))


class Stick(Message):
    entry: int


def stick(ctx: Context, entry: int) -> None:
    transaction.on_commit(partial(hooks.append, entry))
    Label.objects.create(entry_id=entry)


def note_elsewhere(ctx: Context, text: str) -> None:
    Entry.objects.using("other").create(text=text)


@sagas.workflow(key="entry")
async def labelling(flow: Flow, message: Stick) -> None:
    try:
        await flow.step(stick, message.entry)
    except IntegrityError:
        await flow.step(note_elsewhere, f"no entry {message.entry}")


def note(ctx: Context, text: str) -> int:
    return Entry.objects.create(text=text).pk


@shared_task(name="depot.count", bind=True)
def count(self, until: str) -> int:
    """Report from inside a transaction, which is rolled back once there is such an entry."""
    with transaction.atomic():
        Entry.objects.create(text=f"before {until}")
        self.update_state(state="COUNTING", meta={"done": 1})
        while not Entry.objects.filter(text=until).exists():
            time.sleep(0.02)
        transaction.set_rollback(True)
    return 1


@workflow(key="text")
async def noting(flow: Flow, text: str, counts: bool = False) -> int:
    """Only this module's name registers it."""
    flow.set(text=text)
    if counts:
        await flow.call(count.s(text))
    return await flow.step(note, f"noted {text}")


@shared_task(name="depot.enter", bind=True)
def enter(self, text: str, until: str = "") -> str:
    way = "by broker" if "delivery_mode" in self.request.properties else "inline"
    with transaction.atomic():
        Entry.objects.create(text=f"{text} {way}")
    while until and not Entry.objects.filter(text=until).exists():
        time.sleep(0.02)
    return text


def fail_after_noting(ctx: Context, text: str) -> None:
    note(ctx, text)
    fail()


@workflow
async def entering(flow: Flow) -> None:
    async def enter_and_note(text: str, until: str = "", inline: bool = True) -> None:
        entered = await flow.call(enter.s(text, until), inline=inline)
        await flow.step(note, f"noted {entered}")

    await enter_and_note("a", inline=False)
    await enter_and_note("b")
    # The slow one ends only when the others' outcomes have been handled.
    slow = enter_and_note("slow", until="noted d")
    await flow.gather(enter_and_note("c"), slow, enter_and_note("d"))
    await flow.call(enter.s("e"), inline=True)
    with suppress(RuntimeError):
        await flow.step(fail_after_noting, "rolled back")
