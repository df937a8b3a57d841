"""The shapes of JSON that the console and the monitor both return."""

from datetime import datetime
from typing import Annotated, Any, Generic, TypeVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field

from celery_sagas.admin.console.web.display import readable
from celery_sagas.admin.console.web.passwords import masked, masked_headers


def _readable_throughout(value: Any) -> Any:
    if isinstance(value, dict):
        return {readable(name): _readable_throughout(item) for name, item in value.items()}
    if isinstance(value, list):
        return [_readable_throughout(item) for item in value]
    return readable(value) if isinstance(value, str) else value


Object = Annotated[dict[str, Any], BeforeValidator(_readable_throughout)]
Text = Annotated[str, BeforeValidator(readable)]
Masked = Annotated[Text, AfterValidator(masked)]
Headers = Annotated[dict[Text, Text], BeforeValidator(masked_headers)]
Item = TypeVar("Item")


class Output(BaseModel):
    model_config = ConfigDict(from_attributes=True)


class Page(Output, Generic[Item]):
    items: list[Item]
    next: str | None = Field(description="Pass as `after` for the following page.")


class Problem(Output):
    error: Text
    reason: str | None = Field(None, description="With 409: why, as a fixed word.")


class Timeout(Output):
    id: str
    version: int
    due_at: datetime | None
    type: Text | None
    payload: Text | None
    content_type: Text | None
    saga_type: Text
    saga_id: str
    key: Text | None
    overdue: bool


class Event(Output):
    at: datetime
    kind: str
    saga_type: Text
    saga_id: str | None
    key: Text | None
    type: Text | None
    timeout_id: Text | None
    version: int | None
    due_at: datetime | None
    payload: Text | None
    actor: Text | None
    reason: Text | None
    rejection: Text | None = None
    operation_id: Text | None


class DueBucket(Output):
    start: datetime
    end: datetime
    count: int
