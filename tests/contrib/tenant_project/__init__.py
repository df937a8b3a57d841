"""A Django project with a PostgreSQL schema for each tenant, and tenant-schemas-celery."""
