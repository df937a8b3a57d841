"""Building the headers of a request to the satellite."""

from celery_sagas.broker.requests import request_headers

__all__ = ["request_headers"]
