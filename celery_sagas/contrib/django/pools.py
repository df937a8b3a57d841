"""Django's ``"pool"`` option."""

from typing import Any


def is_pooled(django: Any) -> bool:
    return bool(django.settings_dict["OPTIONS"].get("pool"))


def outside_pool(django: Any) -> Any:
    """Make a connection like this one that leads straight to the server."""
    options = {**django.settings_dict["OPTIONS"], "pool": False}
    return type(django)({**django.settings_dict, "OPTIONS": options}, django.alias)


def replace_connections(django: Any) -> None:
    """Have the pool close each of its connections as soon as that is free, and open another."""
    if hasattr(django.pool, "drain"):
        django.pool.drain()
    elif django.connection is not None and not django.in_atomic_block:
        # Before psycopg-pool 3.3, they can only be replaced one at a time.
        django.connection.close()
