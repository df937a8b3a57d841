"""CPU time and memory of a process and everything it started."""

from contextlib import suppress

import psutil
from sqlalchemy import Engine, text


def family(pid: int) -> list[psutil.Process]:
    parent = psutil.Process(pid)
    return [parent, *parent.children(recursive=True)]


def cpu_seconds(pid: int) -> float:
    total = 0.0
    for process in family(pid):
        with suppress(psutil.NoSuchProcess):
            used = process.cpu_times()
            total += used.user + used.system + used.children_user + used.children_system
    return total


def memory_mb(pid: int) -> float:
    """Proportional set size, so that pages shared by forked processes count once."""
    return sum(process.memory_full_info().pss for process in family(pid)) / 1e6


def postgresql_pid(engine: Engine) -> int | None:
    """The server's first process, if it is PostgreSQL and runs on this machine."""
    if engine.dialect.name != "postgresql":
        return None
    with engine.connect() as connection, suppress(psutil.NoSuchProcess):
        backend = psutil.Process(connection.scalar(text("SELECT pg_backend_pid()")))
        if backend.name() == "postgres":
            return backend.ppid()
    return None
