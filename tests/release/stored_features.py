"""A day's work that uses each feature of format 2: its first half, and how it must then end."""

from datetime import datetime, timezone

from celery import signature

from celery_sagas import Message, Saga, TaskSucceeded, handles, on_timeout, starts, workflow
from celery_sagas.testing import Harness


class Opened(Message):
    name: str


class Paid(Message):
    invoice: str


class Daily(Message):
    pass


class Count(Message):
    name: str
    times: int = 0


class Account(Saga, key="name", lookups="invoice", ordered=True):
    name: str
    invoice: str | None = None
    log: list[str] = []

    @starts
    def opened(self, message: Opened, ctx):
        self.invoice = f"invoice of {self.name}"
        ctx.request_timeout(Daily(), cron="0 9 * * *", zone="Europe/Berlin")
        ctx.call(signature("fetch"), limit="one", share=self.name, on_success=self.noted)
        ctx.call(Count(name=self.name, times=30), on_success=self.noted)
        ctx.reply(Count(name=self.name))

    @handles(by="invoice")
    def paid(self, message: Paid, ctx):
        self.log.append("paid")

    @on_timeout
    def daily(self, timeout: Daily, ctx):
        self.log.append("daily")

    def noted(self, outcome: TaskSucceeded[str], ctx):
        self.log.append(outcome.result)


@workflow(key="name", if_running="ignore")
async def counting(flow, count: Count) -> str:
    total = 0
    for _ in range(count.times):
        await flow.sleep(1)
        total += await flow.step(lambda ctx: 2)
    return f"counted {total}"


def harness(url, *more, now=datetime(2026, 1, 1, tzinfo=timezone.utc)):
    settings = {"sagas_limits": {"one": {"concurrency": 1}}, "sagas_journal": "full"}
    return Harness(
        Account, counting, *more, database=url, now=now, sagas_endpoint="stored", **settings
    )


def begin(h):
    h.lose("fetch")
    for name in ("running", "paused"):
        h.ask(Opened(name=name), Count, message_id=name)
    h.instances.pause(Account, "paused")
    h.send(Paid(invoice="invoice of paused")), h.send(Paid(invoice="invoice of late"), delay=60)
    h.sagas.schedule(signature("nightly"), cron="@daily", key="nightly")
    h.advance(20)


def finish(h):
    h.stub("fetch", returns="fetched")
    assert h.ask(Opened(name="running"), Count, message_id="running") == Count(name="running")
    h.advance(60), h._driver.recover(), h.send(Opened(name="late"))
    h.instances.resume(Account, "paused"), h.advance(2 * 86_400)
    logs = {name: sorted(h.state(Account, name).log) for name in ("running", "paused", "late")}
    usual = ["counted 60", "daily", "daily", "fetched"]
    assert logs == {"running": usual, "paused": [*usual, "paid"], "late": [*usual, "paid"]}
    assert [each.name for each in h.tasks].count("nightly") == 2
    assert [each.name for each in h.find(Account, invoice="invoice of running")] == ["running"]
    assert h.instances.journal(Account, "running")[0].body == b'{"name":"running"}'
    assert h.failed == h.calls == []
