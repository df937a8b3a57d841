from datetime import timedelta

import pytest
from celery import Celery
from pydantic import SecretStr

from celery_sagas import (
    ConfigurationError,
    DeclarationError,
    Message,
    Saga,
    Sagas,
    handles,
    on_timeout,
    starts,
)
from tests.engine.parts import Note, Open, diary


class Paid(Message):
    invoice_number: str


class Base(Saga, key="key"):
    key: str

    @starts
    def opened(self, message: Open, ctx):
        pass


def with_method(decorator, function):
    return type("Invoice", (Base,), {"paid": decorator(function), "__module__": __name__})


def takes_paid():
    def method(self, message: Paid, ctx):
        pass

    return method


def takes_open(self, message: Open, ctx):
    pass


def takes_text(self, message: str, ctx):
    pass


def lacks_context(self, message: Note):
    pass


def unresolved(self, message: "Nowhere", ctx):  # noqa: F821
    pass


async def waits(self, message: Note, ctx):
    pass


@pytest.mark.parametrize(
    ("decorator", "function", "words"),
    [
        (handles, takes_paid(), 'Invoice.paid handles Paid, which has no field "key"'),
        (handles(key="invoice_no"), takes_paid(), 'no field "invoice_no"'),
        (handles(key="invoice_number", header="n"), takes_paid(), "both key= and header="),
        (handles, takes_open, "both take Open"),
        (handles, takes_text, "does not say which message"),
        (on_timeout, lambda self, timeout, ctx: None, "does not say which message"),
        (handles, lacks_context, r"\(self, message, ctx\)"),
        (handles, unresolved, "cannot be resolved"),
        (handles, waits, "async"),
    ],
)
def test_a_wrong_handler_is_refused_at_registration_with_the_fix(decorator, function, words):
    with pytest.raises(DeclarationError, match=words):
        Sagas().register(with_method(decorator, function))


def test_a_handler_that_takes_only_replies_needs_no_key():
    cls = with_method(handles(reply=True), takes_paid())
    assert Sagas().register(cls) is cls


class Keyless(Saga):
    number: str


class Misspelt(Saga, key="numbr"):
    number: str


class Demanding(Base):
    total: int


class Idle(Saga, key="number"):
    number: str


@pytest.mark.parametrize(
    ("cls", "words"),
    [
        (Keyless, r'class Keyless\(Saga, key="number"\)'),
        (Misspelt, 'Did you mean "number"'),
        (Demanding, "Demanding.total has no default"),
        (Idle, "@starts"),
        (Open, "not a saga class"),
    ],
)
def test_a_wrong_saga_is_refused_at_registration_with_the_fix(cls, words):
    with pytest.raises(DeclarationError, match=words):
        Sagas().register(cls)


def test_two_classes_cannot_share_a_stored_name():
    sagas = Sagas()
    sagas.register(diary())

    class Twin(Message, name="Open"):
        pass

    def handle(message: Twin, ctx):
        pass

    with pytest.raises(DeclarationError, match='stored as "Diary"'):
        sagas.register(diary())
    with pytest.raises(DeclarationError, match='stored as "Open"'):
        sagas.handler(handle)


def test_a_decorator_given_a_message_class_or_an_unknown_option_says_so():
    with pytest.raises(DeclarationError, match="annotation"):
        starts(Open)
    with pytest.raises(DeclarationError, match='"wait" or "ignore"'):
        handles(if_missing="skip")


def test_a_field_that_json_would_mask_is_refused():
    with pytest.raises(DeclarationError, match="would be lost"):

        class Login(Message):
            password: SecretStr | None


def app_with(name="billing", namespace=None, **values):
    app = Celery(name, set_as_current=False)
    app.config_from_object(values, namespace=namespace)
    return app


@pytest.mark.parametrize(
    ("values", "words"),
    [
        ({"sagas_batchsize": 5}, 'Did you mean "sagas_batch_size"'),
        ({"namespace": "CELERY", "CELERY_SAGAS_RETENSION": 5}, 'Did you mean "sagas_retention"'),
        ({"sagas_batch_size": 0}, "sagas_batch_size cannot be 0"),
        ({"sagas_retry_delays": [1, "soon"]}, "sagas_retry_delays"),
        ({"sagas_routes": {"Open": ["a,b"]}}, "cannot name an endpoint"),
        ({"sagas_error_queue": "billing"}, "come back"),
        ({"name": "__main__"}, "Set sagas_endpoint"),
        ({}, "sagas_database_url is not set"),
        ({"sagas_database_url": "hunter2"}, "not a SQLAlchemy URL such"),
        ({"sagas_database_url": "oracle://db"}, "only PostgreSQL"),
        ({"sagas_modules": "no.such.module"}, "sagas_modules"),
    ],
)
def test_a_wrong_setting_is_refused_with_the_fix(values, words):
    with pytest.raises(ConfigurationError, match=words):
        Sagas(app_with(**values)).migrate()


def test_settings_are_read_under_a_namespace_as_text_or_timedeltas():
    app = app_with(
        namespace="CELERY",
        CELERY_SAGAS_BATCH_SIZE="7",
        CELERY_SAGAS_RETRY_DELAYS=[timedelta(minutes=1), 2],
        CELERY_SAGAS_ROUTES={Open: "orders"},
    )
    settings = Sagas(app).settings
    assert (settings.batch_size, settings.retry_delays) == (7, (60, 2))
    assert (settings.routes, settings.endpoint) == ({"Open": ("orders",)}, "billing")
