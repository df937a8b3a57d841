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


def under(folder, *names):
    return [f"{folder}/{name}" for name in names]


# Most of the tests that can run on any database, and those of them in which a driver matters.
FEATURES = under("tests", "calls", "workflows")
SERVER = under("tests", "store", "databases", "engine", "operations", "monitor", "workers")
SERVER += FEATURES
DRIVER = under("tests", "store", "databases", "workers/test_pools.py", "calls") + [
    f"tests/engine/test_{name}.py"
    for name in ("callers_transactions", "ended_transactions", "giving_up", "time_limits")
]
DJANGO, ASYNC = "tests/contrib/test_django.py", "tests/aio"
FAILOVER = "tests/stacks/failover_cases.py"
# These are about psycopg's scripts and options, and the kept connection, which pg8000 has not.
NOT_FOR_PG8000 = (
    "script or backslashes or share_a_round_trip or connection_cannot_store or sealed_once"
    " or test_kept_connection"
)
# The release cannot migrate on MySQL 9.6, and the others need further servers or a browser.
ELSEWHERE = "what_the_release or rabbitmq or in_browser"


def postgresql(driver, tests, wanted="postgresql"):
    servers = {"postgresql": lambda: Through(driver, PostgreSQL()), "redis": Redis}
    return Stack([*tests, "-k", f"({wanted}) and not ({ELSEWHERE})"], servers)


def mysql(server, driver, tests, pip=()):
    servers = {"mysql": lambda: Through(driver, server()), "redis": Redis}
    pip = ("mysqlclient", *pip) if driver == "mysqldb" else pip
    return Stack([*tests, DJANGO, "-k", f"(mysql or asyncmy) and not ({ELSEWHERE})"], servers, pip)


MYSQL_8_0, MYSQL_8_4, MYSQL_9 = (partial(MySQL, version) for version in ("8.0", "8.4", "9.6"))

DATABASES = {
    "sqlite": Stack(
        [*SERVER, DJANGO, ASYNC, "-k", f"sqlite and not ({ELSEWHERE})"], {"redis": Redis}
    ),
    "postgresql-psycopg": postgresql("psycopg", SERVER),
    "postgresql-psycopg2": postgresql("psycopg2", DRIVER),
    "postgresql-pg8000": postgresql("pg8000", DRIVER, f"postgresql and not ({NOT_FOR_PG8000})"),
    "postgresql-async": postgresql(
        "psycopg", [ASYNC, "tests/contrib/test_examples.py"], "asyncpg or psycopg_async"
    ),
    "postgresql-django": postgresql("psycopg", [DJANGO]),
    "postgresql-django-pool": postgresql("psycopg", ["tests/contrib/test_django_pool.py"], "pool"),
    "postgresql-pgbouncer": Stack(["tests/stacks/pgbouncer_cases.py"]),
    "postgresql-failover": Stack([FAILOVER, "-k", "postgresql"], {"redis": Redis}),
    "mysql-8.4-failover": Stack([FAILOVER, "-k", "mysql"], {"redis": Redis}),
    "mysql-8.4-group": Stack(["tests/stacks/group_replication_cases.py"]),
    "mysql-8.0-pymysql-1.1": mysql(MYSQL_8_0, "pymysql", [*SERVER, ASYNC], ("pymysql==1.1.*",)),
    "mysql-8.4-mysqlclient": mysql(
        MYSQL_8_4,
        "mysqldb",
        [*DRIVER, "tests/stacks/other_driver_cases.py"],
        ("mysql-connector-python",),
    ),
    "mysql-9.6-pymysql": mysql(MYSQL_9, "pymysql", [*SERVER, ASYNC]),
    "mysql-9.6-mysqlclient": mysql(MYSQL_9, "mysqldb", DRIVER),
    "mariadb-pymysql": mysql(MariaDB, "pymysql", [*SERVER, ASYNC]),
    "mariadb-mysqlclient": mysql(MariaDB, "mysqldb", DRIVER),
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
