"""The fixture for pytest-django. Every suite loads this file, so it does not import Django."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

import pytest

from celery_sagas.testing.pytest_plugin import opener

if TYPE_CHECKING:
    from celery_sagas.testing import Harness


@pytest.fixture
def django_saga_harness(
    request: pytest.FixtureRequest, db: None
) -> Iterator[Callable[..., Harness]]:
    """``harness = django_saga_harness()`` runs on the test's transaction."""
    from celery_sagas.contrib.django.testing import django_harness

    yield from opener(request, django_harness)
