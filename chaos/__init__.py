"""A fault campaign against celery-sagas, on servers of its own. Run it with `make chaos`."""
