"""`sagas.aio` on each async driver."""

import asyncio
import threading
from contextlib import nullcontext

import pytest
from sqlalchemy.ext.asyncio import (
    AsyncConnection,
    AsyncSession,
    async_scoped_session,
    async_sessionmaker,
    create_async_engine,
)

from celery_sagas import InvalidArgument, signals
from celery_sagas.testing import Harness
from tests.engine.parts import Note, Open

KINDS = [AsyncSession, AsyncConnection]
AWKWARD = '50% {ü} "🚚" \\ \' $1 :x \0'


async def use_every_method(scene, session):
    aio, task, given = scene.aio, scene.app.signature, {"session": session}
    await aio.send(Open(key=AWKWARD), **given)
    assert await aio.send(Note(key=AWKWARD, text="once"), message_id=AWKWARD, **given) == AWKWARD
    await aio.send(Note(key=AWKWARD, text="twice"), message_id=AWKWARD, **given)
    assert len(await aio.send_many([Note(key=AWKWARD, text="many")] * 2, **given)) == 2
    await aio.publish(Note(key=AWKWARD, text="later"), delay=10, headers={"a": AWKWARD}, **given)
    await aio.enqueue(task("now"), **given)
    for name, key in (("replaced", "kept"), ("scheduled", "kept"), ("dropped", AWKWARD)):
        await aio.schedule(task(name), delay=5, key=key, **given)
    assert await aio.unschedule(AWKWARD, **given) is True
    assert await aio.unschedule(AWKWARD, **given) is False


def assert_all_arrived(scene):
    scene.run()
    scene.advance(60)
    state = scene.play(lambda _: scene.aio.state(scene.Diary, AWKWARD))
    assert state.seen == ["open", "once", "many", "many", "later"]
    assert [row.type for row in scene.publisher.published] == ["now", "scheduled"]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("commit", [True, False])
def test_everything_commits_or_rolls_back_with_the_caller(scene, kind, commit):
    async def story(engine):
        async with kind(engine) as session:
            await use_every_method(scene, session)
            assert scene.publisher.wakes == 0
            await (session.commit if commit else session.rollback)()

    scene.play(story)
    assert bool(scene.publisher.wakes) is commit
    if commit:
        assert_all_arrived(scene)
    else:
        assert scene.rows("messages") == scene.rows("tasks") == scene.rows("receipts") == []


@pytest.mark.parametrize("kind", [None, *KINDS])
def test_with_no_transaction_to_join_everything_commits_at_once(scene, kind):
    async def story(engine):
        async with kind(engine) if kind else nullcontext() as session:
            await use_every_method(scene, session)
            assert scene.publisher.wakes > 0

    scene.play(story, isolation_level="AUTOCOMMIT")
    assert_all_arrived(scene)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("inner", "outer"), [(True, True), (True, False), (False, True)])
def test_signals_and_wake_ups_need_the_savepoint_and_the_transaction(scene, kind, inner, outer):
    timeout, heard = scene.a_timeout(), []

    def hear(**_):
        heard.append(scene.timeouts.get(timeout).version)

    async def story(engine):
        async with kind(engine) as session:
            await session.execute(scene.own_write())
            savepoint = await session.begin_nested()
            await scene.aio.send(Note(), session=session)
            await session.run_sync(lambda plain: scene.timeouts.trigger(timeout, session=plain))
            await (savepoint.commit if inner else savepoint.rollback)()
            assert (heard, scene.publisher.wakes) == ([], 0)
            await (session.commit if outer else session.rollback)()
            await session.execute(scene.own_write())
            await session.commit()

    signals.timeout_changed.connect(hear, sender=scene.sagas)
    scene.play(story)
    assert (heard, scene.publisher.wakes) == (([2], 2) if inner and outer else ([], 0))


def test_senders_that_wait_for_a_lock_leave_the_loop_free_to_release_it(scene):
    async def story(engine):
        async def in_a_session():
            async with AsyncSession(engine) as session, session.begin():
                await scene.aio.send(Note(), message_id="same", session=session)

        async with AsyncSession(engine) as holder:
            await scene.aio.send(Open(), message_id="same", session=holder)
            # More than there are threads, ours and the loop's together.
            alone = [scene.aio.send(Note(), message_id="same") for _ in range(50)]
            waiting = asyncio.gather(in_a_session(), *alone)
            await asyncio.sleep(0)
            await asyncio.to_thread(int)
            await scene.aio.send(Note(text="meanwhile"), session=holder)
            assert not waiting.done()
            await holder.commit()
        await waiting

    scene.play(story)
    scene.run()
    assert scene.state(scene.Diary, "k").seen == ["open", "meanwhile"]


def test_a_slow_receiver_holds_up_no_other_task_and_outlasts_a_cancellation(scene):
    timeout = scene.a_timeout()
    begun, may_end, woken = threading.Event(), threading.Event(), threading.Event()
    scene.publisher.wake = lambda *_: woken.set()

    def hear(**_):
        begun.set()
        may_end.wait(60)

    async def story(engine):
        async def request():
            async with AsyncSession(engine) as session, session.begin():
                await session.run_sync(lambda plain: scene.timeouts.trigger(timeout, session=plain))
                await scene.aio.send(Note(), session=session)

        task = asyncio.create_task(request())
        assert await asyncio.to_thread(begun.wait, 60)
        assert not (task.done() or woken.is_set())
        task.cancel()
        may_end.set()
        with pytest.raises(asyncio.CancelledError):
            await task
        assert await asyncio.to_thread(woken.wait, 60)

    signals.timeout_changed.connect(hear, sender=scene.sagas)
    scene.play(story)
    scene.run()
    assert sorted(scene.state(scene.Diary, "k").seen) == ["note", "open", "ring"]


def test_a_scoped_session_stands_for_the_current_one(scene):
    async def story(engine):
        scoped = async_scoped_session(async_sessionmaker(engine), asyncio.current_task)
        for key, end in (("undone", scoped.rollback), ("kept", scoped.commit)):
            await scene.aio.send(Open(key=key), session=scoped)
            await end()
        await scoped.remove()

    scene.play(story)
    assert [row.body for row in scene.rows("messages")] == [b'{"key":"kept","after":null}']


def test_a_session_on_another_database_is_refused(scene, new_database):
    other = new_database(scene.async_url.get_backend_name()).partition("://")[2]

    async def story(_):
        engine = create_async_engine(f"{scene.async_url.drivername}://{other}")
        async with AsyncSession(engine) as session:
            with pytest.raises(InvalidArgument, match="on another database"):
                await scene.aio.send(Open(), session=session)
        await engine.dispose()

    scene.play(story)


def test_a_harness_handles_each_message_as_its_transaction_commits(scene):
    async def story(engine):
        async def request(key):
            async with AsyncSession(engine) as session, session.begin():
                await scene.aio.send(Open(key=key), session=session)
            return (await scene.aio.state(scene.Diary, key)).seen

        return await asyncio.gather(*map(request, "abcdef"))

    with Harness(scene.sagas, database=scene.url):
        assert scene.play(story) == [["open"]] * 6
    with Harness(scene.sagas), pytest.raises(InvalidArgument, match=r"database=url"):
        scene.play(lambda engine: send_in_a_session(scene, engine))


async def send_in_a_session(scene, engine):
    async with AsyncSession(engine) as session:
        await scene.aio.send(Open(), session=session)
