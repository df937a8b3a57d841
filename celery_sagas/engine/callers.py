"""Doing work for application code, in whichever transaction it belongs to.

That is the running handler's, else the caller's, else one of our own.
"""

from collections.abc import Callable
from typing import TypeVar

from celery_sagas.api import keys
from celery_sagas.api.definition import SagaDefinition
from celery_sagas.api.errors import InvalidArgument
from celery_sagas.api.saga import Saga
from celery_sagas.core.rows import Address
from celery_sagas.engine.mail import Mail
from celery_sagas.engine.runtime import Runtime
from celery_sagas.engine.sender import Sender
from celery_sagas.engine.unit import Unit
from celery_sagas.store.store import Store

_T = TypeVar("_T")


def post(runtime: Runtime, session: object, compose: Callable[[Sender], _T]) -> _T:
    """Send something. It is all checked before any of it is stored."""
    if handling := runtime.handling():
        return compose(handling.sender())
    database, mail = runtime.database, Mail(runtime)
    result = compose(Sender(runtime, mail))
    if database.has_caller(session):
        with database.join(session) as connection:
            mail.write(runtime.store(connection))
        database.after_commit(session, mail.committed)
        return result
    if mail.is_one_plain_message():
        with database.brief() as connection:
            mail.write(runtime.store(connection))
    elif mail.has_rows():
        runtime.transact(mail.write)
    mail.committed()
    return result


def in_unit(runtime: Runtime, session: object, work: Callable[[Unit], _T]) -> _T:
    if handling := runtime.handling():
        return work(handling.unit)

    def run(store: Store) -> tuple[Mail, _T]:
        unit = Unit(runtime, store)
        result = work(unit)
        unit.write()
        return unit.mail, result

    database = runtime.database
    if database.has_caller(session):
        with database.join(session) as connection:
            mail, result = run(runtime.store(connection))
        database.after_commit(session, mail.committed)
    else:
        mail, result = runtime.transact(run)
        mail.committed()
    return result


def state(runtime: Runtime, cls: type[Saga], key: object) -> Saga | None:
    definition = runtime.registry.saga(cls.__stored_names__[0])
    if definition is None or definition.cls is not cls:
        definition = SagaDefinition(cls)
    refs = [Address(name, key_text(cls, key)) for name in definition.names]
    handling = runtime.handling()
    locked = handling.unit.instances if handling else {}
    rows = [locked[ref].row for ref in refs if ref in locked]
    with runtime.brief() as store:
        rows += store.sagas.read([ref for ref in refs if ref not in locked])
    stored = (definition.load(row.state, row.state_version) for row in rows if row.state)
    return next(stored, None)


def key_text(cls: type[Saga], key: object) -> str:
    try:
        return keys.key_of(keys.blank(cls, keys.spread(key, len(cls.__key_fields__))))
    except InvalidArgument as error:
        raise InvalidArgument(f"{key!r:.100} is not a key of {cls.__name__}: {error}") from None
