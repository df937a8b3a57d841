from contextlib import contextmanager
from datetime import datetime, timedelta, timezone

from tests.support.servers import fresh_database, server_url
from tests.support.site import deployed
from tests.workers.billing import Issued, notes

BILLING = "tests.workers.billing"


@contextmanager
def billing_site(broker, database="postgresql", folder=None, **settings):
    broker_url = server_url(broker)
    with (
        fresh_database(database, folder) as database_url,
        deployed(BILLING, database_url, broker_url, **settings) as site,
    ):
        notes.create(site.engine)
        yield site


def from_now(**duration):
    return datetime.now(timezone.utc) + timedelta(**duration)


def issue(site, number):
    """Issue an invoice that is due in 30 days, and wait for its timeout."""
    site.sagas.send(Issued(number=number, due=from_now(days=30)))
    return site.wait_until(lambda: site.sagas.timeouts.list(saga="Invoice", key=number))[0]
