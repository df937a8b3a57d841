"""What is kept of a run after its end: its result or its reason, and its fields."""

import json
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, ClassVar, Generic, TypeVar

from pydantic import PydanticUserError

from celery_sagas.api import codec, results
from celery_sagas.api.errors import InvalidArgument, WorkflowFailed
from celery_sagas.api.stored import Stored
from celery_sagas.api.task_arguments import sendable

_T = TypeVar("_T")
WAS_ERASED = "It was erased."


class Returned(Stored, Generic[_T], name="Returned"):
    """Checks a result against the type that its function is annotated with."""

    __is_result__: ClassVar[bool] = True

    result: _T


@dataclass(frozen=True)
class RunOutcome:
    # The result, as ``api.results`` splits it.
    data: Any = None
    shapes: Any = None
    fields: dict[str, Any] = field(default_factory=dict)
    reason: str | None = None
    is_erased: bool = False

    @classmethod
    def load(cls, stored: bytes | None) -> "RunOutcome":
        return cls(**codec.parse("The outcome", stored)) if stored else cls()

    def dump(self) -> bytes | None:
        """Return None if there is nothing to keep."""
        values = {k: v for k, v in vars(self).items() if v or (k == "data" and v is not None)}
        return codec.plain_json(values) if values else None

    def result_as(self, annotation: Any) -> Any:
        """Return the result as that type. One that does not fit it comes back as it was stored."""
        if annotation is not Any:
            shapes = {results.SHAPES: self.shapes} if self.shapes else {}
            with suppress(InvalidArgument, PydanticUserError):
                cls: Any = Returned.__class_getitem__(annotation)
                return codec.load(cls, codec.plain_json({"result": self.data, **shapes})).result
        return results.restore(self.data, self.shapes)


ERASED = RunOutcome(is_erased=True)


@dataclass(frozen=True)
class Conclusion:
    """What a signature is told of its workflow: the result, or why there is none."""

    status: str
    key: str
    cause: str | None = None
    data: Any = None
    shapes: Any = None
    has_result: bool = False

    @classmethod
    def of(
        cls, status: str, key: str, outcome: RunOutcome, cause: str | None = None
    ) -> "Conclusion":
        if outcome.is_erased:
            return cls(status, key, WAS_ERASED)
        has_result = status == "completed"
        return cls(status, key, cause or outcome.reason, outcome.data, outcome.shapes, has_result)

    @classmethod
    def load(cls, text: str) -> "Conclusion":
        return cls(**codec.parse("The workflow's outcome", text.encode()))

    def dump(self) -> bytes:
        return json.dumps(vars(self)).encode()

    def result(self, workflow: str, app: Any) -> Any:
        """Return the result in a form that the app's serializers can pass on."""
        if not self.has_result:
            raise WorkflowFailed(workflow, self.key, self.status, self.cause)
        result = results.restore(self.data, self.shapes)
        is_json = "json" in (app.conf.task_serializer, app.conf.result_serializer)
        return sendable(result, ()) if is_json else result


def storable(result: Any, annotation: Any, max_bytes: int) -> Any:
    """Return a result that JSON lacks, such as a model, as the data that its annotation reads."""
    with suppress(ValueError):
        results.split(result)
        return result
    with suppress(InvalidArgument, PydanticUserError):
        cls: Any = Returned.__class_getitem__(annotation)
        body = codec.dump(cls.model_construct(result=result), max_bytes)
        return codec.parse("The result", body)["result"]
    return result
