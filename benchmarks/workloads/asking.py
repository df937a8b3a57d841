"""Waiting for an answer, and finding a saga by a lookup. Times are medians, in milliseconds."""

import asyncio
import time
from hashlib import blake2b

import sqlalchemy as sa

from benchmarks import copies, marks
from benchmarks.bench import Bench, WorkNotDone
from benchmarks.contenders import tables
from benchmarks.workloads.timing import UNTIMED, timed
from celery_sagas import AskTimeout
from celery_sagas.api import codec
from celery_sagas.engine import lanes


def one_at_a_time(bench: Bench) -> dict:
    bench.warm_up()
    return timed(bench, "ask", bench.numbers(UNTIMED + bench.sized(200)), bench.contender.ask)


def together(bench: Bench) -> dict:
    """200 questions at once from one event loop, whose engine has the trial's "pool"."""
    bench.warm_up()
    app, numbers, borrowed = bench.contender, bench.numbers(bench.sized(200)), []
    sa.event.listen(
        app.engine, "checkout", lambda *_: borrowed.append(app.engine.pool.checkedout())
    )

    async def is_answered(number: str) -> bool:
        try:
            answer = await app.sagas.aio.ask(app.Question(number=number), app.Answer)
        except (AskTimeout, sa.exc.TimeoutError):
            return False
        return answer.number == number

    async def ask_all() -> list[bool]:
        return await asyncio.gather(*map(is_answered, numbers))

    cpu, began = bench.cpu(), time.time()
    answered = sum(asyncio.run(ask_all()))
    return {
        "together": len(numbers) / (time.time() - began),
        "unanswered": len(numbers) - answered,
        "connections": max(borrowed),
        **bench.cpu_since(cpu, "together", len(numbers)),
    }


def fill(bench: Bench) -> dict:
    """Ship one parcel, and copy it. PostgreSQL lacks the index's hash, so those are loaded."""
    app, wanted = bench.contender, bench.sized(bench.trial.options["waiting"]) + 2 * UNTIMED
    if tables.count("celery_sagas_lookups") < wanted:
        bench.warm_up()
        original, *others = bench.numbers(wanted)
        app.sagas.send(app.Shipped(number=original))
        bench.finish("begun", [original])
        bench.stop_workers()
        _copy_with_lookup(bench, "Parcel", original, others)
    return {"waiting": tables.count("celery_sagas_lookups")}


def _copy_with_lookup(bench: Bench, saga: str, original: str, others: list[str]) -> None:
    _load_hashes(bench.trial.name, saga, [bench.contender.code_of(number) for number in others])
    copies.make(
        original,
        len(others),
        "sagas",
        "lookups",
        source="hashes",
        entry="hashes.entry",
        value="hashes.code",
        meta="jsonb_set(t.meta::jsonb, '{{by:code}}', to_jsonb(hashes.mark))::json",
    )


def _load_hashes(endpoint: str, saga: str, codes: list[str]) -> None:
    with tables.engine.begin() as connection:
        connection.exec_driver_sql(
            "DROP TABLE IF EXISTS hashes;"
            "CREATE UNLOGGED TABLE hashes (n integer, code text, entry text, mark bigint)"
        )
        with connection.connection.cursor().copy("COPY hashes FROM STDIN") as copy:
            for n, code in enumerate(codes, 1):
                entry = blake2b(codec.plain_json([endpoint, saga, "code", code]), digest_size=16)
                copy.write_row((n, code, entry.hexdigest(), lanes.hash_of(repr([code]))))


def lookups(bench: Bench) -> dict:
    """Each parcel is picked at random and used once, so that none is favoured by a cache."""
    bench.warm_up()
    app = bench.contender
    numbers = copies.some_keys("Parcel", 2 * UNTIMED + bench.sized(400))

    def find(number: str) -> str:
        [parcel] = app.sagas.find(app.Parcel, code=app.code_of(number))
        return parcel.number

    def scan(number: str) -> str:
        app.sagas.ask(app.Scanned(code=app.code_of(number)))
        return number

    found = timed(bench, "find", numbers[::2], find)
    scanned = timed(bench, "by_lookup", numbers[1::2], scan)
    if marks.times("done").keys() != set(numbers[1::2]):
        raise WorkNotDone("The messages by lookup did not reach just their own parcels.")
    return found | scanned


def fill_workflows(bench: Bench) -> dict:
    """Start one workflow that waits and one that ends, and copy each for half of the instances."""
    app, half = bench.contender, bench.sized(bench.trial.options["waiting"]) // 2 + 2 * UNTIMED
    if tables.count("celery_sagas_lookups") < half:
        bench.warm_up()
        (waiting, *others), (ended, *_) = bench.numbers(half), bench.numbers(half)
        app.delivery.delay(waiting, waits=True)
        app.delivery.delay(ended, waits=False).get(60)
        bench.wait(lambda: app.sagas.find(app.delivery, code=app.code_of(waiting)), str)
        bench.stop_workers()
        _copy_with_lookup(bench, "delivery", waiting, others)
        copies.make(ended, len(others), "sagas")
        for original in (waiting, ended):
            body = copies.with_key("body", "t.saga_key")
            copies.make(original, len(others), "receipts", message_id=copies.ID, body=body)
    return {"instances": tables.count("celery_sagas_sagas WHERE saga_type = 'delivery'")}


def handles(bench: Bench) -> dict:
    """Each instance is picked at random and used once."""
    app, count = bench.contender, UNTIMED + bench.sized(500)
    ended = copies.some_keys("delivery", 2 * count, "completed")
    query = sa.text(
        "SELECT saga_key, message_id FROM celery_sagas_receipts WHERE saga_key = ANY(:k)"
    )
    with tables.engine.connect() as connection:
        ids = dict(connection.execute(query, {"k": ended[::2]}).all())

    def find(number: str) -> str:
        [handle] = app.sagas.find(app.delivery, code=app.code_of(number))
        return handle.key

    return (
        timed(bench, "get", ended[::2], lambda key: app.delivery.handle(id=ids[key]).get())
        | timed(bench, "get_by_key", ended[1::2], lambda key: app.delivery.handle(key).get())
        | timed(bench, "find", copies.some_keys("delivery", count), find)
    )
