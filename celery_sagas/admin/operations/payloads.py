"""JSON that an operator typed, checked against the class it stands for."""

from celery_sagas.admin.operations.errors import BadInput
from celery_sagas.admin.operations.rows import parse_json
from celery_sagas.api import codec, state
from celery_sagas.api.errors import suggestion
from celery_sagas.api.limits import check_size
from celery_sagas.api.message import Message


def typed_object(text: str, max_bytes: int) -> dict[str, object]:
    check_size("The JSON", len(text), max_bytes)
    try:
        values = parse_json(text)
    except ValueError as error:
        raise BadInput(f"Cannot read that: {error}. Names and text need double quotes.") from None
    if not isinstance(values, dict):
        raise BadInput('The JSON must be an object, such as {"field": "value"}.')
    return values


def typed_message(cls: type[Message], text: str, max_bytes: int) -> Message:
    values = typed_object(text, max_bytes)
    fields = cls.model_fields
    known = {*fields, *(field.alias for field in fields.values() if field.alias)}
    # Pydantic would drop a misspelt field, and the edit would seem to have worked.
    if cls.model_config.get("extra") != "allow" and (unknown := sorted(values.keys() - known)):
        raise BadInput(
            f'{cls.__name__} has no field "{unknown[0]}".{suggestion(unknown[0], known)}'
        )
    body = codec.plain_json(values)
    if nested := state.unknown_in(codec.load(cls, body), body):
        raise BadInput(f'{cls.__name__} has no field "{nested[0]}", so its value would be lost.')
    return codec.load(cls, body)
