"""Run by test_django.py: an operator's session under Django, printing the timeout at its end."""

import contextlib
import io

import django
from django.core.management import call_command

django.setup()

from celery_sagas.contrib.django import sagas  # noqa: E402
from tests.operations import billing  # noqa: E402


def run(*args):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        call_command("sagas", *args)
    return output.getvalue()


billing.register(sagas)
local = ("--tz", "America/New_York")
run("migrate")
run("send", "InvoiceIssued", "number=A-1", "due=2131-03-10 12:00", *local)
run("send", "Charge", "card=100%")
while sagas._parts.loop.step():
    pass
assert "Moved 1 timeout" in run("timeouts", "reschedule", "--key", "A-1", "--by", "24h", "--yes")
assert "2131-03-11 13:00:00-04:00" in run("show", "Invoice", "A-1", *local)
assert "Retrying 1 failed" in run("failed", "retry", "--error", "100%", "--yes")
assert "Nothing is overdue" in run("status")
assert "This code knows them all" in run("check")
print("Timeouts:", run("timeouts", "list", "--due-after", "2131-03-11T17:00Z", "--json"))
