"""``python -m celery_sagas.demo``: a real worker, with no server and no project."""
