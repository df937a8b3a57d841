"""The same checkout in DBOS, for comparison. Its caller makes the order the workflow's id."""

import logging

from dbos import DBOS

log = logging.getLogger(__name__)


@DBOS.step()
def reserve(order: str) -> None:
    log.warning("Reserved %s", order)


@DBOS.step()
def release(order: str) -> None:
    log.warning("Released %s", order)


@DBOS.step()
def charge(order: str) -> None:
    log.warning("Charged %s", order)


@DBOS.step()
def refund(order: str) -> None:
    log.warning("Refunded %s", order)


@DBOS.step()
def ship(order: str) -> str:
    return f"parcel-{order}"


@DBOS.workflow()
def checkout(order: str) -> str:
    undos = []
    try:
        reserve(order)
        undos.append(release)
        charge(order)
        undos.append(refund)
        if DBOS.recv("approval", timeout_seconds=2 * 86_400) is None:
            raise TimeoutError("nobody approved")
        DBOS.sleep(3600)
        return ship(order)
    except Exception:
        for undo in reversed(undos):
            undo(order)
        raise
