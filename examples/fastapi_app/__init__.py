"""Seats that are held for ten minutes, and freed unless they are paid for.

From the repository's root:

    uvicorn examples.fastapi_app.web:api
    celery -A examples.fastapi_app.app worker
"""
