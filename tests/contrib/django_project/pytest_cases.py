"""Run by pytest-django."""

from datetime import timedelta

import pytest
from django.db import transaction

from celery_sagas.contrib.django import sagas
from tests.contrib.django_project.depot.models import Entry
from tests.contrib.django_project.depot.sagas import Opened


@pytest.mark.parametrize("again", [False, True])
def test_a_month_passes_in_the_tests_transaction(django_saga_harness, again):
    harness = django_saga_harness()
    with transaction.atomic():
        sagas.send(Opened(number="P", due=harness.now + timedelta(days=30)))
    assert [entry.text for entry in Entry.objects.all()] == ["opened P"]
    harness.advance(timedelta(days=30))
    assert Entry.objects.filter(text="expired P").exists()
