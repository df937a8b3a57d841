"""The engine: route, load, decide and commit, as plain values. No SQL and no Celery."""
