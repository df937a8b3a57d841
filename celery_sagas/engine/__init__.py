"""Handling messages, changing timeouts, recovering and dispatching. No Celery, Kombu or web."""
