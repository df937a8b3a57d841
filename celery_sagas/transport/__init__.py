"""Everything that touches Celery or the broker: tasks, bootsteps, publishing and wire formats."""
