"""The supported stacks. Each has a row, under its name, in docs/supported.md."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from chaos.servers import MariaDB, PostgreSQL, RabbitMQ, Redis
from tests.stacks.brokers import NO_AWS, RabbitMQ4
from tests.stacks.databases import MySQL, Through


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


# The folders whose tests run once for each database.
ON_EACH = [
    f"tests/{name}" for name in ("store", "engine", "databases", "operations", "monitor", "workers")
]
DJANGO = "tests/contrib/test_django.py"


def database(kind, server, driver, *more, pip=()):
    """One server through one driver. `more` are further tests."""
    wanted = {"postgresql": "postgresql", "mysql": "mysql or asyncmy"}[kind]
    # A real worker is tried on Redis alone.
    tests = [*ON_EACH, *more, "-k", f"({wanted}) and not rabbitmq"]
    return Stack(tests, {kind: lambda: Through(driver, server()), "redis": Redis}, pip)


def on_mysql(server, driver, *more, pip=()):
    pip = ("mysqlclient", *pip) if driver == "mysqldb" else pip
    return database("mysql", server, driver, DJANGO, *more, pip=pip)


MYSQL_8_0, MYSQL_8_4, MYSQL_9 = (partial(MySQL, version) for version in ("8.0", "8.4", "9.6"))

DATABASES = {
    "sqlite": Stack([*ON_EACH, DJANGO, "tests/aio", "-k", "sqlite"], {"redis": Redis}),
    "postgresql-psycopg": database("postgresql", PostgreSQL, "psycopg"),
    "postgresql-psycopg2": database("postgresql", PostgreSQL, "psycopg2"),
    "postgresql-pg8000": database("postgresql", PostgreSQL, "pg8000"),
    "postgresql-async": Stack(
        ["tests/aio", "tests/contrib/test_examples.py", "-k", "asyncpg or psycopg_async"],
        {"postgresql": PostgreSQL, "redis": Redis},
    ),
    "postgresql-django": Stack(
        [DJANGO, "-k", "postgresql"], {"postgresql": PostgreSQL, "redis": Redis}
    ),
    "mysql-8.0-pymysql-1.1": on_mysql(MYSQL_8_0, "pymysql", "tests/aio", pip=("pymysql==1.1.*",)),
    "mysql-8.4-mysqlclient": on_mysql(
        MYSQL_8_4, "mysqldb", "tests/stacks/other_driver_cases.py", pip=("mysql-connector-python",)
    ),
    "mysql-9.6-pymysql": on_mysql(MYSQL_9, "pymysql", "tests/aio"),
    "mysql-9.6-mysqlclient": on_mysql(MYSQL_9, "mysqldb"),
    "mariadb-pymysql": on_mysql(MariaDB, "pymysql", "tests/aio"),
    "mariadb-mysqlclient": on_mysql(MariaDB, "mysqldb"),
}


def broker(kind, server, *more, **env):
    """Messages between endpoints, calls and the satellite, on one broker."""
    tests = [
        "tests/services",
        "tests/tasks/test_calls.py",
        "tests/workers/test_satellite.py",
        *more,
    ]
    other = {"redis": "not rabbitmq and not databases", "rabbitmq": "not redis"}[kind]
    servers = {"postgresql": PostgreSQL, "mysql": MariaDB, "redis": Redis, "rabbitmq": RabbitMQ}
    return Stack([*tests, "-k", other], servers | {kind: server}, env=env)


ON_4 = "tests/stacks/rabbitmq_cases.py"
BROKERS = {
    "redis": broker("redis", Redis),
    "rabbitmq-3": broker("rabbitmq", RabbitMQ),
    "rabbitmq-4-classic": broker("rabbitmq", RabbitMQ4, ON_4),
    "rabbitmq-4-quorum": broker("rabbitmq", RabbitMQ4, ON_4, SAGAS_TEST_QUEUE_TYPE="quorum"),
    "sqs": Stack(["tests/stacks/sqs_cases.py"], pip=("moto[server,sqs]", "pycurl"), env=NO_AWS),
}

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
