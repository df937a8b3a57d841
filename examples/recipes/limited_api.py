"""Sync many tenants' contacts with an API that limits each tenant, and all of them together."""

from urllib.error import HTTPError
from urllib.request import Request, urlopen

from celery import Celery

from celery_sagas import BackOff, RetryPolicy, Sagas

app = Celery("crm")
app.conf.sagas_limits = {"crm": {"rate": "50/s", "rate_per_share": "5/s", "concurrency": 10}}
sagas = Sagas(app)


@app.task
def push_contact(tenant: str, contact: int) -> None:
    request = Request(f"https://crm.example/{tenant}/contacts/{contact}", method="PUT")
    try:
        urlopen(request, timeout=10).close()
    except HTTPError as error:
        if error.code not in (429, 503):
            raise
        wait = error.headers.get("Retry-After", "")
        # A 429 is about this tenant. A 503 is about everyone.
        raise BackOff(int(wait) if wait.isdigit() else 30, everyone=error.code == 503) from error


def sync(tenant: str, contacts: list[int]) -> None:
    for contact in contacts:
        task = push_contact.s(tenant, contact)
        sagas.enqueue(task, limit="crm", share=tenant, retry=RetryPolicy(attempts=5))
