"""The supported stacks. Each has a row, under its name, in docs/supported.md."""

from collections.abc import Callable
from dataclasses import dataclass, field

from chaos.servers import MariaDB, PostgreSQL, RabbitMQ, Redis
from tests.stacks.databases import Through


@dataclass
class Stack:
    #: Arguments for pytest.
    tests: list[str]
    #: For a name in tests.support.servers, what makes a context manager that has a `url()`.
    #: It may install its program with `conda_programs`.
    servers: dict[str, Callable] = field(default_factory=dict)
    #: Python packages, or versions of them, that the dev extra does not install.
    pip: tuple[str, ...] = ()
    env: dict[str, str] = field(default_factory=dict)


def database(kind, server, driver, pip=()):
    """The store's contract and the engine's behaviour, on one server through one driver."""
    tests = ["tests/store", "tests/engine", "-k", kind]
    return Stack(tests, {kind: lambda: Through(driver, server()), "redis": Redis}, pip)


DATABASES = {
    "sqlite": Stack(["tests/store", "tests/engine", "tests/aio", "-k", "sqlite"]),
    "postgresql-psycopg": database("postgresql", PostgreSQL, "psycopg"),
    "mariadb-pymysql": database("mysql", MariaDB, "pymysql"),
}

BROKERS: dict[str, Stack] = {}

MONITORS = {
    "sentry-2": Stack(
        ["tests/contrib/test_sentry.py"],
        {"postgresql": PostgreSQL, "redis": Redis},
        ("sentry-sdk==2.*",),
    ),
    "sentry-3": Stack(
        ["tests/contrib/test_sentry.py"],
        {"postgresql": PostgreSQL, "redis": Redis},
        ("sentry-sdk==3.*",),
    ),
    "flower": Stack(
        ["tests/stacks/flower_cases.py"], {"redis": Redis, "rabbitmq": RabbitMQ}, ("flower",)
    ),
    "prometheus": Stack(["tests/stacks/prometheus_cases.py"]),
}

STACKS = DATABASES | BROKERS | MONITORS
