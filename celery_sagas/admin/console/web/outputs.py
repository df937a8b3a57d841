"""Keeping JSON answers readable, and the shape of a refusal."""

from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field

from celery_sagas.admin.console.web.display import readable
from celery_sagas.operations.passwords import masked, masked_headers


def readable_throughout(value: Any) -> Any:
    if isinstance(value, dict):
        return {readable(name): readable_throughout(item) for name, item in value.items()}
    if isinstance(value, list):
        return [readable_throughout(item) for item in value]
    return readable(value) if isinstance(value, str) else value


Text = Annotated[str, BeforeValidator(readable)]
Masked = Annotated[Text, AfterValidator(masked)]
Headers = Annotated[dict[Text, Text], BeforeValidator(masked_headers)]


class Output(BaseModel):
    model_config = ConfigDict(from_attributes=True)


class Problem(Output):
    error: Text
    reason: str | None = Field(None, description="With 409: why, as a fixed word.")
