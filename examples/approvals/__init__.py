"""Invoices that wait for their approvers' votes. The sagas are the only data: there is no table.

From the repository's root:

    celery -A examples.approvals.app sagas migrate
    celery -A examples.approvals.app worker
    uvicorn examples.approvals.web:api

Then try it at http://127.0.0.1:8000/docs.
"""
