"""Errors from real drivers that look like an outage and are not, or the reverse."""

import pytest
import sqlalchemy as sa

from celery_sagas.store.faults import fault_of


def test_too_many_parameters_is_the_querys_own_fault(postgresql_url):
    url = sa.make_url(postgresql_url).set(drivername="postgresql+psycopg")
    query = sa.select(sa.literal(1).in_(range(70_000)))
    with (
        sa.create_engine(url, poolclass=sa.NullPool).connect() as connection,
        pytest.raises(sa.exc.OperationalError, match="65535") as raised,
    ):
        connection.execute(query)
    assert fault_of(raised.value) is None
