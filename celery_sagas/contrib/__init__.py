"""Integrations with Django, Flask, Alembic and OpenTelemetry."""
