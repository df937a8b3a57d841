import uuid
from datetime import datetime, timezone

from tests.console.billing import Extended, Invoice, Issued

DUE = datetime(2091, 3, 4, 10, 0, tzinfo=timezone.utc)


def issue(site, number=None, *, note="first", due=DUE):
    """Start an invoice, and return its CheckPayment timeout."""
    number = number or f"A-{uuid.uuid4().hex[:8]}"
    site.sagas.send(Issued(number=number, due=due, note=note))
    site.wait_until(lambda: site.sagas.state(Invoice, number), "the invoice")
    return check_of(site, number)


def check_of(site, number):
    found = site.sagas.timeouts.list(saga="Invoice", key=number)
    return next((timeout for timeout in found if timeout.type == "CheckPayment"), None)


def fail(site, number):
    """Put an Extended for that invoice in the failed list, and return its entry."""
    before = {entry.id for entry in site.sagas.failed.list()}
    site.sagas.send(Extended(number=number, days=-1))
    return site.wait_until(
        lambda: next((entry for entry in site.sagas.failed.list() if entry.id not in before), None)
    )


def submit(client, path, page="/timeouts", **fields):
    """Post a form as a browser would, with the token that came with a page."""
    root = page.removesuffix("/timeouts") or "/"
    client.get(page)
    token = client.get_cookie("sagas_csrf", path=root).value
    return client.post(path, data={"csrf_token": token, **fields})
