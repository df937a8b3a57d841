"""With django-tenants and tenant-schemas-celery, each task runs in its sender's schema."""

import json

from tests.contrib.processes import ROOT, python
from tests.support.brokers import isolated_settings
from tests.tasks.work import Journal

PROJECT = "tests.contrib.tenant_project"
WAYS = ("delay", "enqueue", "schedule", "chain 1", "chain 2", "header", "body", "async")
WAYS += ("async def", "cron", "call", "retry", "child", "undo")
EXPECTED = {f"{tenant} {way}": tenant for tenant in ("acme", "zenith") for way in WAYS}


def test_each_task_runs_in_the_schema_of_its_sender(
    postgresql_url, redis_url, new_endpoint, saga_worker, saga_wait, tmp_path
):
    settings = isolated_settings(redis_url, new_endpoint(redis_url))
    settings |= {"result_backend": redis_url, "result_expires": 600}
    env = {
        "DJANGO_SETTINGS_MODULE": f"{PROJECT}.settings",
        "TENANTS_DATABASE": postgresql_url,
        "TENANTS_CELERY": json.dumps(settings),
        "TENANTS_JOURNAL": str(tmp_path),
    }
    journal = Journal(tmp_path)

    python("-m", f"{PROJECT}.sender", env=env)
    saga_worker(f"{PROJECT}.celery:app", env=env, cwd=ROOT, concurrency=1)

    saga_wait(lambda: set(journal.labels("")) >= EXPECTED.keys())
    assert {each["label"]: each["schema"] for each in journal.entries("")} == EXPECTED
