"""`check` says what keeps a handler from ending its transaction."""

from celery_sagas.admin.operations.checks import run_checks
from celery_sagas.store.dialects.mysql import MySql


def protection(e):
    e.app.conf.broker_url = "memory://"
    [found] = [each for each in run_checks(e.sagas) if each.check == "transactions"]
    assert found.level == "ok"
    return found.message


def test_it_names_the_protection_that_this_server_gives(url, endpoint, monkeypatch):
    e = endpoint(url)
    said = protection(e)
    if e.engine.name == "postgresql":
        assert "The server refuses" in said
    else:
        assert ("XA" if e.engine.dialect.is_mariadb else "screened") in said
        monkeypatch.setattr(MySql, "_start_xa", lambda *_: False)
        assert "screened" in protection(e)


def test_sqlite_has_its_authorizer(sqlite_url, endpoint):
    e = endpoint(sqlite_url)
    e.migrate()
    assert "authorizer" in protection(e)
