from celery_sagas.testing.waiting import wait_until

__all__ = ["wait_until"]
