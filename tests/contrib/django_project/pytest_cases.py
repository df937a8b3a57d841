"""Run by pytest-django."""

from datetime import timedelta

import pytest
from celery import signature
from django.db import transaction

from celery_sagas import Flow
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


@sagas.workflow
async def relabel(flow: Flow, label: str) -> None:
    flow.enqueue(signature("print", [label]), unique="print", debounce=5)


def test_a_debounced_task_joins_views_and_workflows_transactions(django_saga_harness):
    harness = django_saga_harness()
    with transaction.atomic():
        first = sagas.enqueue(signature("print", ["view"]), unique="print", debounce=5)
        relabel.delay("workflow")
    with transaction.atomic():
        sagas.enqueue(signature("print", ["undone"]), unique="print", debounce=5)
        transaction.set_rollback(True)
    harness.advance(5)
    assert [(task.id, *task.args) for task in harness.tasks] == [(first, "workflow")]
