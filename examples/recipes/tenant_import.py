"""Import pages from an API that allows five requests a second, fairly among tenants."""

from celery import shared_task

from celery_sagas import Flow, Message, workflow

# For app.conf.sagas_limits.
LIMITS = {"crm": {"rate": "5/s", "concurrency": 10, "concurrency_per_share": 3}}


class StartImport(Message):
    tenant: str
    pages: int


class Imported(Message):
    tenant: str
    rows: int


@shared_task
def fetch(tenant: str, page: int) -> int:
    print(f"Fetching page {page} for {tenant}")
    return 100


@workflow(key="tenant")
async def tenant_import(flow: Flow, start: StartImport) -> None:
    calls = [
        flow.call(fetch.s(start.tenant, page), returns=int, limit="crm", share=start.tenant)
        for page in range(start.pages)
    ]
    flow.publish(Imported(tenant=start.tenant, rows=sum(await flow.gather(*calls))))
