"""Index a document once its edits pause for 30 seconds, or after five minutes if they never do."""

from datetime import timedelta

from celery import shared_task

from celery_sagas import Context, Message, Saga, on_timeout, starts


class Edited(Message):
    document: str


class Settled(Message):
    pass


@shared_task
def index(document: str) -> None:
    print(f"Indexing {document}")


class Debounce(Saga, key="document"):
    document: str

    @starts
    def edited(self, message: Edited, ctx: Context) -> None:
        ctx.request_timeout(Settled(), delay=timedelta(seconds=30), name="quiet")
        if ctx.is_new:
            ctx.request_timeout(Settled(), delay=timedelta(minutes=5), name="at the latest")

    @on_timeout
    def settled(self, timeout: Settled, ctx: Context) -> None:
        ctx.enqueue(index.s(self.document))
        ctx.complete()
