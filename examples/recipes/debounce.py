"""Index a document once its edits pause for 30 seconds, or after five minutes if they never do."""

from celery import shared_task

from celery_sagas import Context, Message


class Edited(Message):
    document: str


@shared_task
def index(document: str) -> None:
    print(f"Indexing {document}")


def edited(message: Edited, ctx: Context) -> None:
    document = message.document
    ctx.enqueue(index.s(document), unique=f"index-{document}", debounce=30, max_wait=300)
