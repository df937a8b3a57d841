"""What runs in a Celery worker: the loop, the dispatcher, the watchdog, tasks and bootsteps."""
