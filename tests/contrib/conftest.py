from tests.contrib.depot import depot  # noqa: F401
