"""Run by Django's own test runner, once for each database driver."""

import asyncio
import os
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import datetime, timedelta, timezone
from unittest import mock, skipIf
from zoneinfo import ZoneInfo

from asgiref.sync import async_to_sync, sync_to_async
from django import db
from django.core.management import CommandError, call_command
from django.db import connection, transaction
from django.http import JsonResponse, StreamingHttpResponse
from django.test import TestCase, TransactionTestCase, override_settings
from django.urls import path

from celery_sagas import ChangeRejected, InvalidArgument, NotFound, Unrecoverable, signals
from celery_sagas.contrib.django import sagas
from celery_sagas.contrib.django.pools import is_pooled
from celery_sagas.contrib.django.testing import SagaTestMixin
from celery_sagas.store import liveness
from celery_sagas.worker.dispatcher import Dispatcher
from celery_sagas.worker.pace import Pace
from tests.contrib.django_project.depot.models import Entry, Label
from tests.contrib.django_project.depot.sagas import (
    ENDINGS,
    Opened,
    Parcel,
    Stick,
    Weigh,
    Weighed,
    Write,
    attempts,
    count,
    cut_connection,
    fail,
    hooks,
    noting,
    session_id,
    weighing,
)
from tests.support.servers import unique_name

LATER = datetime.now(timezone.utc) + timedelta(days=30)
needs_a_server = skipIf(connection.vendor == "sqlite", "SQLite has no connection to lose")


def entries():
    return sorted(Entry.objects.values_list("text", flat=True))


def waiting():
    with connection.cursor() as cursor:
        cursor.execute("SELECT count(*) FROM celery_sagas_messages")
        return cursor.fetchone()[0]


def work():
    """Handle all that is ready, in batches as large as they come."""
    with mock.patch.object(Pace, "claim_size", return_value=100):
        while sagas._parts.loop.step():
            pass


def work_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline, entries()
        Dispatcher(sagas._parts.runtime).tick()
        sagas._parts.loop.work()


async def open_parcels(request):
    due = datetime(2099, 1, 1, tzinfo=timezone.utc)
    await asyncio.gather(*(sagas.aio.send(Opened(number=each, due=due)) for each in "PQ"))
    return JsonResponse({"started": await sagas.aio.state(Parcel, "Q") is not None})


def watch_note(request):
    """Stream each status, and whether the request holds a connection once it has waited."""
    Entry.objects.count()

    def stream():
        yield from (f"{each.status} " for each in noting.handle("a").watch(0.05))
        yield str(connection.connection is not None)

    return StreamingHttpResponse(stream())


async def watch_note_async(request):
    handle = await noting.aio.delay("a")

    async def stream():
        async for each in handle.aio.watch(0.05):
            yield f"{each.status} "
        yield str(await sync_to_async(lambda: connection.connection is not None)())

    return StreamingHttpResponse(stream())


urlpatterns = [
    path("parcels/", open_parcels),
    path("note/", watch_note),
    path("note/async/", watch_note_async),
]
with_urls = override_settings(ROOT_URLCONF=__name__)


class Case(TransactionTestCase):
    databases = {"default", "other"}

    def setUp(self):
        hooks.clear()
        attempts.clear()
        # Every case leaves rows behind, which the flush after it must have removed.
        assert (waiting(), sagas.timeouts.list(), sagas.failed.list()) == (0, [], [])


class Sending(Case):
    def test_a_workflow_has_a_task_and_its_link_joins_the_transaction(self):
        signature = weighing.s(Weigh(number="1"))
        assert signature.type.name == f"{weighing.__module__}.weighing"
        with suppress(RuntimeError), transaction.atomic():
            weighing.apply_async([Weigh(number="2")], link=signature)
            fail()
        weighing.apply_async([Weigh(number="3")], link=signature)
        with connection.cursor() as cursor:
            cursor.execute("SELECT saga_key, state FROM celery_sagas_tasks")
            assert list(cursor.fetchall()) == [("3", "deferred")]

    def test_row_and_message_vanish_together(self):
        with self.assertRaises(RuntimeError), transaction.atomic():
            Entry.objects.create(text="order")
            sagas.send(Write(text="a"), message_id="given")
            fail()
        assert (entries(), waiting()) == ([], 0)
        sagas.send(Write(text="a"), message_id="given")
        assert waiting() == 1

    def test_an_inner_savepoint_takes_only_its_own_message(self):
        with transaction.atomic():
            sagas.send(Write(text="outer"))
            with suppress(RuntimeError), transaction.atomic():
                Entry.objects.create(text="order")
                sagas.send(Write(text="inner"))
                fail()
        work()
        assert entries() == ["outer"]

    def test_workers_are_woken_only_after_the_commit(self):
        with (
            mock.patch.object(sagas._parts.runtime.publisher, "wake") as wake,
            transaction.atomic(),
        ):
            sagas.send(Write(text="a"))
            wake.assert_not_called()
        wake.assert_called_once()

    @with_urls
    def test_an_async_view_sends_and_reads(self):
        assert async_to_sync(self.async_client.post)("/parcels/").json() == {"started": False}
        work()
        assert entries() == ["opened P", "opened Q"]

    def test_async_code_under_a_block_joins_it(self):
        for text in ("kept", "undone"):
            with transaction.atomic():
                async_to_sync(sagas.aio.send)(Write(text=text))
                transaction.set_rollback(text == "undone")
        work()
        assert entries() == ["kept"]

    def test_a_transaction_on_another_alias_is_refused(self):
        with self.assertRaisesRegex(InvalidArgument, '"other"'), transaction.atomic("other"):
            Entry.objects.using("other").create(text="order")
            sagas.send(Write(text="a"))
        assert (Entry.objects.using("other").count(), waiting()) == (0, 0)

    def test_a_repeated_id_or_a_rejected_change_leaves_the_block_usable(self):
        with transaction.atomic():
            sagas.send(Write(text="a"), message_id="same")
            sagas.send(Write(text="b"), message_id="same")
            with self.assertRaises(ChangeRejected):
                sagas.timeouts.cancel("00000000-0000-0000-0000-000000000000")
            Entry.objects.create(text="order")
        work()
        assert entries() == ["a", "order"]

    def test_a_transaction_begun_by_hand_is_joined(self):
        transaction.set_autocommit(False)
        self.addCleanup(transaction.set_autocommit, True)
        sagas.send(Write(text="a"))
        transaction.rollback()
        assert waiting() == 0
        transaction.rollback()

    @needs_a_server
    def test_a_send_after_a_restart_works(self):
        cut_connection()
        sagas.send(Write(text="a"))
        assert waiting() == 1

    @needs_a_server
    def test_a_lost_connection_raises_djangos_own_error(self):
        with self.assertRaises(db.OperationalError), transaction.atomic():
            cut_connection()
            sagas.send(Write(text="a"))
        assert waiting() == 0


class Starting(Case):
    def test_a_start_is_not_found_until_its_block_commits(self):
        with transaction.atomic():
            handle = noting.delay("a")
            self.assertRaises(NotFound, handle.ready)
            Entry.objects.create(text="order")
        assert handle.status == "pending"
        work()
        assert (handle.get(0), handle.fields) == (
            Entry.objects.get(text="noted a").pk,
            {"text": "a"},
        )

    def test_a_start_goes_with_its_block_or_savepoint(self):
        with suppress(RuntimeError), transaction.atomic():
            undone = [noting.delay("a")]
            fail()
        with transaction.atomic():
            noting.delay("b")
            with suppress(RuntimeError), transaction.atomic():
                undone.append(noting.delay("c"))
                fail()
        work()
        assert entries() == ["noted b"]
        for handle in (*undone, noting.handle("a")):
            self.assertRaises(NotFound, handle.get)

    def test_a_wait_inside_a_block_is_refused_and_leaves_it_usable(self):
        earlier = noting.delay("a")
        with transaction.atomic():
            for handle in (earlier, noting.delay("b")):
                for wait in (handle.get, lambda handle=handle: list(handle.watch())):
                    self.assertRaisesRegex(InvalidArgument, "non_atomic_requests", wait)
        work()
        assert entries() == ["noted a", "noted b"]

    @needs_a_server
    @with_urls
    def test_a_streaming_request_gives_up_its_connection(self):
        noting.delay("a")
        assert b"".join(self.client.get("/note/").streaming_content) == b"pending False"

    @needs_a_server
    @with_urls
    async def test_an_async_stream_gives_up_its_connection(self):
        response = await self.async_client.get("/note/async/")
        assert [each async for each in response.streaming_content] == [b"pending ", b"False"]

    @needs_a_server
    @skipIf(is_pooled(connection), "The pool keeps the connections")
    @with_urls
    def test_after_a_request_a_watch_leaves_the_session_alone(self):
        self.client.post("/parcels/")
        before = session_id()
        assert len(list(noting.delay("a").watch(0.05))) == 1
        assert session_id() == before


class Attempt(Case):
    def batch(self, then):
        sagas.send_many([Write(text="a"), Write(text="b", then=then), Write(text="c")])
        work_until(lambda: work() or waiting() == len(sagas.failed.list()))
        return sagas.failed.list()

    def test_writes_hooks_and_messages_of_a_failed_handler_vanish(self):
        (failed,) = self.batch("raise")
        assert "on purpose" in failed.error
        assert entries() == sorted(hooks) == ["a", "c"]

    def test_what_a_handler_sends_in_a_block_goes_with_the_block(self):
        assert (self.batch("undone"), entries()) == ([], ["a", "b", "c", "kept"])

    def test_a_handler_that_ends_the_transaction_fails_alone(self):
        # Django never closes an in-memory database.
        ways = {*ENDINGS, "roll back, then write"}
        for way in ways - ({"close"} if connection.vendor == "sqlite" else set()):
            with self.subTest(way):
                (failed,) = self.batch(way)
                assert (b'"b"' in failed.body, entries()) == (True, ["a", "c"]), failed.error
                sagas.failed.discard(failed)
                Entry.objects.all().delete()

    def test_a_swallowed_error_is_blamed_on_its_own_message(self):
        (failed,) = self.batch("swallow")
        assert b'"b"' in failed.body
        assert "atomic()" in failed.error
        assert entries() == sorted(hooks) == ["a", "c"]

    def test_an_error_in_a_savepoint_is_harmless(self):
        assert self.batch("savepoint") == []
        assert entries() == attempts == ["a", "b", "c"]

    def test_the_contexts_session_shares_the_transaction(self):
        assert self.batch("session") == []
        assert entries() == ["100% by session", "a", "b", "c"]

    def test_a_failing_hook_skips_neither_other_hooks_nor_signals(self):
        receiver = mock.Mock()
        signals.saga_started.connect(started := lambda **named: receiver())
        sagas.send_many([Write(text="a", then="bad hook"), Opened(number="P", due=LATER)])
        with self.assertLogs("celery_sagas", "ERROR"):
            work_until(lambda: work() or not waiting())
        signals.saga_started.disconnect(started)
        assert (hooks, attempts, receiver.call_count) == (["a", "P"], ["a"], 1)

    def test_a_step_that_breaks_a_foreign_key_raises_in_its_workflow(self):
        one, two = (Entry.objects.create(text=text).pk for text in "12")
        sagas.send_many([Stick(entry=each) for each in (one, -1, two)])
        work_until(lambda: work() or waiting() == len(sagas.failed.list()))
        assert sagas.failed.list() == []
        assert sorted(Label.objects.values_list("entry", flat=True)) == hooks == [one, two]
        assert Entry.objects.using("other").get().text == "no entry -1"

    def test_a_workflows_own_code_may_query_no_alias_in_any_thread(self):
        def in_a_new_thread():
            work()
            db.connections.close_all()

        sagas.send(Weigh(number="here", directly="other"))
        work()
        sagas.send(Weigh(number="there", directly="other"))
        with ThreadPoolExecutor(1) as other:
            other.submit(in_a_new_thread).result()
        assert ["used SQL" in each.error for each in sagas.failed.list()] == [True, True]

    def test_any_text_is_kept(self):
        number = "50% ü 🚚 %s ?"
        sagas.send(Opened(number=number, due=LATER))
        work()
        assert sagas.state(Parcel, number).number == number

    def test_a_due_time_is_the_same_instant_whatever_the_connections_zone(self):
        # New York's clocks show 01:30 twice that night.
        due = datetime(2099, 11, 1, 1, 30, 0, 123456, ZoneInfo("America/New_York"), fold=1)
        sagas.send(Opened(number="far", due=due))
        sagas.send(Opened(number="hour", due=datetime.now(timezone.utc) + timedelta(hours=1)))
        sagas.send(Opened(number="past", due=datetime.now(timezone.utc) - timedelta(minutes=1)))
        work_until(lambda: "expired past" in entries())
        hour, far = sagas.timeouts.list()
        assert far.due_at == datetime(2099, 11, 1, 6, 30, 0, 123456, timezone.utc)
        assert (hour.key, hour.overdue) == ("hour", False)

    def test_a_naive_time_is_refused_with_advice(self):
        with self.assertRaisesRegex(InvalidArgument, "zone"):
            sagas.send(Write(text="a"), at=datetime.now())

    @needs_a_server
    def test_a_connection_lost_in_a_handler_spends_no_attempt(self):
        assert self.batch("disconnect") == []
        assert entries() == ["a", "b", "c"]

    @needs_a_server
    def test_the_dispatcher_reconnects_after_an_outage(self):
        dispatcher = Dispatcher(sagas._parts.runtime)
        dispatcher.tick()
        cut_connection()
        assert dispatcher.tick() is False
        with mock.patch.object(liveness, "is_doubtful", return_value=False):
            cut_connection()
            with self.assertRaisesRegex(Exception, "(?i)connection|gone away"):
                dispatcher.tick()
            assert dispatcher.tick() is False

    @needs_a_server
    @skipIf(is_pooled(connection), "The pool keeps the connections")
    def test_a_kept_connection_serves_a_thread_that_lost_its_own_in_a_transaction(self):
        database = sagas._parts.runtime.database

        def wake_up():
            with database.across_tasks():
                work()
                return session_id()

        sagas.send(Write(text="a"))
        with ThreadPoolExecutor(1) as other:
            kept = other.submit(wake_up).result()
        sagas.send(Write(text="b"))
        with transaction.atomic():
            connection.close()
        assert wake_up() == kept
        assert (entries(), sagas.failed.list()) == (["a", "b"], [])
        database.close()

    def test_a_forked_child_uses_a_connection_of_its_own(self):
        sagas.send(Write(text="parent"))
        inherited = connection.connection
        if (pid := os.fork()) == 0:
            try:
                sagas.send(Write(text="child"))
                shared = connection.connection is inherited
                connection.close()
                os._exit(shared)
            finally:
                os._exit(2)
        assert os.waitpid(pid, 0)[1] == 0
        work()
        assert entries() == ["child", "parent"]


class Commands(Case):
    def test_call_command_changes_a_timeout_or_raises(self):
        sagas.send(Opened(number="P", due=LATER))
        work()
        (timeout,) = sagas.timeouts.list()
        call_command("sagas", "timeouts", "cancel", timeout.id)
        assert sagas.timeouts.list() == []
        with self.assertRaises(CommandError):
            call_command("sagas", "timeouts", "cancel", unique_name())

    def test_a_flush_that_is_declined_or_elsewhere_keeps_the_rows(self):
        sagas.send(Write(text="a"))
        with mock.patch("builtins.input", return_value="no"):
            call_command("flush")
        call_command("flush", database="other", interactive=False)
        assert waiting() == 1


class VirtualTime(SagaTestMixin, TestCase):
    harness_options = {"now": datetime(2030, 1, 1, tzinfo=timezone.utc)}

    def setUp(self):
        hooks.clear()
        assert (waiting(), self.harness.timeouts.list()) == (0, [])

    def test_a_timeout_fires_when_the_clock_gets_there(self):
        sagas.send(Opened(number="P", due=datetime(2030, 1, 31, tzinfo=timezone.utc)))
        self.harness.advance(timedelta(days=30, seconds=-1))
        assert (entries(), hooks) == (["opened P"], ["P"])
        self.harness.advance(1)
        assert entries() == ["expired P", "opened P"]

    def test_messages_are_handled_as_the_outermost_block_ends(self):
        with transaction.atomic():
            with transaction.atomic():
                sagas.send(Write(text="kept"))
            with suppress(RuntimeError), transaction.atomic():
                sagas.send(Write(text="undone"))
                fail()
            assert entries() == []
        assert entries() == ["kept"]
        assert self.harness.messages(Write) == [Write(text="kept")]

    @with_urls
    async def test_an_async_views_messages_are_handled_at_once(self):
        assert (await self.async_client.post("/parcels/")).json() == {"started": True}

    def test_a_workflows_steps_use_the_orm_and_its_own_code_may_not(self):
        assert sagas.ask(Weigh(number="1"), Weighed).entries == 1
        assert entries() == hooks[-1:] == ["once"] and "twice" not in hooks
        with self.assertRaisesRegex(Unrecoverable, "used SQL"):
            sagas.send(Weigh(number="2", directly="default"))

    def test_a_workflow_starts_as_the_outermost_block_ends(self):
        with transaction.atomic():
            kept = noting.delay("kept")
            with suppress(RuntimeError), transaction.atomic():
                undone = noting.delay("undone")
                fail()
            self.assertRaises(NotFound, kept.ready)
            self.assertRaisesRegex(InvalidArgument, "non_atomic_requests", kept.get)
        assert kept.get() == Entry.objects.get(text="noted kept").pk
        self.assertRaises(NotFound, undone.ready)
        with transaction.atomic():
            assert kept.status == "completed"

    def test_a_real_task_reports_from_a_block_that_it_rolls_back(self):
        Entry.objects.create(text="a")
        self.harness.stub(count, returns=count, after=60)
        updates = list(noting.delay("a", counts=True).watch())
        assert [each.meta for update in updates for each in update.progress] == [{"done": 1}]
        assert (updates[-1].status, entries()) == ("completed", ["a", "noted a"])

    def test_asking_inside_a_block_is_refused(self):
        with self.assertRaisesRegex(InvalidArgument, "non_atomic_requests"), transaction.atomic():
            sagas.ask(Weigh(number="1"), Weighed)

    def test_a_handlers_error_reaches_the_test(self):
        with self.assertRaisesRegex(RuntimeError, "on purpose"):
            sagas.send(Write(text="a", then="raise"))
        assert (entries(), hooks) == ([], [])


class VirtualTimeWithRealCommits(SagaTestMixin, TransactionTestCase):
    def test_a_message_is_handled_at_the_commit(self):
        with transaction.atomic():
            sagas.send(Opened(number="P", due=self.harness.now + timedelta(days=1)))
            assert entries() == []
        self.harness.advance(timedelta(days=1))
        assert entries() == ["expired P", "opened P"]
