"""Messages, sagas and the rules for declaring them. No SQL and no Celery."""
