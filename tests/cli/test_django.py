import json

from tests.contrib.processes import python
from tests.contrib.test_django import environment


def test_a_day_is_24_hours_across_a_clock_change_under_django_without_use_tz(postgresql_url):
    output = python("-m", "tests.cli.django_session", env=environment(postgresql_url, USE_TZ=False))
    (timeout,) = json.loads(output.rpartition("Timeouts:")[2])
    assert timeout["due_at"] == "2131-03-11T17:00:00+00:00"
