"""Mail a user's comments together, an hour after the first of them."""

from datetime import timedelta

from celery import shared_task

from celery_sagas import Context, Message, Saga, on_timeout, starts


class Commented(Message):
    user: str
    text: str


class DigestDue(Message):
    pass


@shared_task
def send_digest(user: str, comments: list[str]) -> None:
    print(f"Mailing {len(comments)} comments to {user}")


class Digest(Saga, key="user"):
    user: str
    comments: list[str] = []

    @starts
    def commented(self, message: Commented, ctx: Context) -> None:
        self.comments.append(message.text)
        if ctx.is_new:
            ctx.request_timeout(DigestDue(), delay=timedelta(hours=1))

    @on_timeout
    def due(self, timeout: DigestDue, ctx: Context) -> None:
        ctx.enqueue(send_digest.s(self.user, self.comments))
        ctx.complete()
