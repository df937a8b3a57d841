"""Runs the migrations on the connection that ``celery_sagas.store.schema.migrate`` passes in."""

from alembic import context

attributes = context.config.attributes
context.configure(
    connection=attributes["connection"],
    version_table=attributes["version_table"],
    version_table_schema=attributes.get("schema"),
)
with context.begin_transaction():
    context.run_migrations()
