"""The pipeline. Its fields are all that the pages know of a document."""

from datetime import timedelta

from celery_sagas import Abort, Cancelled, Flow, Message, workflow
from documents.tasks import add_to_library, count_pages, find_keywords, withdraw


class Reviewed(Message):
    is_approved: bool


@workflow(lookups=("stage",), receives=[Reviewed])
async def publish_document(flow: Flow, upload: str, title: str) -> list[str]:
    try:
        flow.set(title=title, stage="checking")
        try:
            pages = await flow.call(count_pages.s(upload), returns=int, raises=UnicodeDecodeError)
        except UnicodeDecodeError:
            raise Abort("The file is not text in UTF-8.") from None

        flow.set(stage="reading", pages=pages)
        keywords = await flow.call(find_keywords.s(upload), returns=list[str])

        flow.set(stage="review", keywords=keywords)
        review = await flow.receive(Reviewed, timeout=timedelta(days=7), name="review")
        if review is None or not review.is_approved:
            raise Abort("It was rejected." if review else "Nobody reviewed it within a week.")

        flow.set(stage="publishing")
        await flow.call(add_to_library.s(upload, title, keywords))
        return keywords
    except (Abort, Cancelled):
        await flow.call(withdraw.s(upload))
        raise
