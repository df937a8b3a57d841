"""Inline calls whose tasks and steps write through a framework's own connection."""

import pytest

from tests.contrib.inline_flask_app import Line, Write, writing


@pytest.mark.parametrize(("database", "pool"), [("postgresql", "prefork"), ("mysql", "threads")])
def test_tasks_and_steps_write_with_djangos_orm(database, pool, new_database, depot):
    site = depot(new_database(database))
    worker = site.worker(pool=pool, wait=False)
    site.run("entering.delay().get(150)")
    entered = ["a by broker", *(f"{text} inline" for text in ("b", "c", "d", "e", "slow"))]
    noted = [f"noted {text}" for text in ("a", "b", "c", "d", "slow")]
    assert sorted(site.sql("SELECT text FROM depot_entry")) == sorted(entered + noted)
    assert "Traceback" not in worker.logs()


def test_each_task_and_step_has_a_flask_context_of_its_own(deploy, sqlite_url, any_broker_url):
    site = deploy("tests.contrib.inline_flask_app", sqlite_url, any_broker_url)
    Line.__table__.create(site.engine)
    worker = site.worker(concurrency=1)
    site.sagas.send(Write(key="k"))
    site.sagas.handle(writing, "k").get(120)
    assert sorted(text for (text,) in site.sql("SELECT text FROM line")) == [
        *(f"step {text} []" for text in "abc"),
        *(f"task {text} []" for text in ("a inline", "b inline", "c by broker")),
    ]
    assert "Traceback" not in worker.logs()
