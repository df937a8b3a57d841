from contextlib import ExitStack

import pytest

from tests.workers.sites import billing_site

pytestmark = [pytest.mark.slow, pytest.mark.starts_early(wave=3)]


@pytest.fixture
def billing(tmp_path):
    """`billing(broker, database, **settings)` is a Site that runs billing.py."""
    with ExitStack() as stack:
        yield lambda *kinds, **settings: stack.enter_context(
            billing_site(*kinds, folder=tmp_path, **settings)
        )
