"""Amazon SQS's rules for names, and what its errors mean."""

import re
from typing import Any

from celery_sagas.api.errors import InvalidArgument
from celery_sagas.api.settings import Settings

DRIVER = "sqs"
# How long a poll of ours waits for a message, and so how long its thread may take to stop.
POLL_SECONDS = 2

_LONGEST_NAME = 80
_NAME = re.compile(r"[A-Za-z0-9_-]+(\.fifo)?")
# Not about the message: the account is being throttled, or its credentials have lapsed.
_REFUSES_ALL = re.compile("Throttl|LimitExceeded|OverLimit|Token|Signature|Security")


def options(app: Any, timeout: float) -> dict[str, Any]:
    """By itself, botocore waits a minute for an answer and asks five times."""
    limits = {
        "connect_timeout": timeout,
        "read_timeout": timeout + POLL_SECONDS,
        "retries": {"total_max_attempts": 1},
    }
    given = (app.conf.broker_transport_options or {}).get("client-config") or {}
    return {"max_retries": 0, "wait_time_seconds": POLL_SECONDS, "client-config": given | limits}


def check_queues(app: Any, settings: Settings) -> None:
    connection = app.connection_for_read()
    if connection.transport.driver_type == DRIVER:
        for name in settings.endpoint, settings.satellite_queue:
            check_name(connection, name)


def check_name(connection: Any, name: str) -> None:
    """Kombu adds the prefix, and replaces punctuation."""
    prefix = connection.transport_options.get("queue_name_prefix", "")
    stored = re.sub(r"(?!\.fifo$)[!-/:-@\[-`{-~]", "_", prefix + name)
    if len(stored) > _LONGEST_NAME or not _NAME.fullmatch(stored):
        raise InvalidArgument(
            f'SQS cannot have a queue named "{prefix}{name}". A name there is at most '
            f"{_LONGEST_NAME} letters, digits and punctuation marks of ASCII, with no space."
        )


def is_outage(error: BaseException) -> bool:
    status, code, _ = _answer(error)
    return status >= 500 or status == 429 or bool(_REFUSES_ALL.search(code))


def explained(error: BaseException) -> InvalidArgument | None:
    status, _, text = _answer(error)
    if status != 413 and "must be shorter than" not in text:
        return None
    return InvalidArgument(
        f"SQS refused it as too large, after Kombu's encoding added four fifths. {text} "
        "Store large data elsewhere and send a reference to it."
    )


def _answer(error: BaseException) -> tuple[int, str, str]:
    """The status, code and text of botocore's ``ClientError``, which may not be installed."""
    response = getattr(error, "response", None)
    if not isinstance(response, dict):
        return 0, "", ""
    said = response.get("Error", {})
    status = response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
    return status, said.get("Code") or "", said.get("Message") or ""
