"""Integrations with Django, pytest-django, Flask, Alembic, OpenTelemetry and Sentry."""
