"""Giving each kind of message row to its receivers."""

from datetime import timedelta
from functools import partial

from celery_sagas.api.context import Context
from celery_sagas.api.errors import UnknownType
from celery_sagas.api.message import Message
from celery_sagas.api.timeouts import view
from celery_sagas.core.rows import MessageRow
from celery_sagas.engine import outcomes, requests
from celery_sagas.engine.handling import Handling
from celery_sagas.engine.instance import Instance
from celery_sagas.engine.plan import Plan, Target, decode
from celery_sagas.engine.runtime import logger
from celery_sagas.engine.unit import Unit


def deliver(unit: Unit, plan: Plan) -> str | None:
    """Handle one row. Returns why it belongs in the failed list, or None if it is finished."""
    handling = Handling(unit, plan.row)
    if plan.row.kind == "request":
        requests.apply_stored(unit, plan.row)
    elif plan.row.kind == "outcome":
        return outcomes.deliver(handling, unit.instances[plan.refs[0]])
    elif plan.row.kind == "timeout":
        _fire(handling, unit.instances[plan.refs[0]])
    elif plan.message is not None:
        if plan.row.held and (problem := _waited_in_vain(unit, plan.targets[0], plan.message)):
            return problem
        handling.run(plan.message, partial(_run_receivers, handling, plan, plan.message))
    return None


def _fire(handling: Handling, instance: Instance) -> None:
    row = handling.row
    live = instance.is_live(row.saga_id)
    timeout = instance.timeouts.get(row.meta["timeout_id"]) if live else None
    if timeout is None or timeout.trigger_id != row.message_id:
        return
    definition = instance.definition
    cls = definition.timeout_class(timeout.type)
    if cls is None:
        raise UnknownType(
            f'{definition.cls.__name__} has no @on_timeout handler for "{timeout.type}". If the '
            f'class was renamed, give it aliases=["{timeout.type}"].'
        )
    message = decode(cls, row.body)
    handling.timeout = view(timeout, handling.unit.now, definition, message)
    instance.timeouts.fire(timeout)
    handler = definition.timeout_handlers[cls]
    handling.run(message, partial(handling.run_saga, instance, handler, message))
    # Middleware may have skipped the handler, and the timeout is spent all the same.
    instance.timeouts.keep_changes()


def _run_receivers(handling: Handling, plan: Plan, message: Message, context: Context) -> None:
    for target in plan.targets:
        _to_saga(handling, target, message, context)
    for function in plan.plain:
        handling.run_function(function, message, context)


def _to_saga(handling: Handling, target: Target, message: Message, context: Context) -> None:
    unit, row, mark = handling.unit, handling.row, target.handler.mark
    instance = _instance(unit, target)
    status = instance.row.status
    if status == "live" and row.saga_id in (None, instance.row.id):
        handling.run_saga(instance, target.handler, message, context)
    elif target.blank is None:
        _not_found(handling, target, instance, message, context)
    elif mark.role == "starts":
        if status != "new" and mark.ignore:
            _drop(handling, instance)
        elif status == "aborting":
            _hold(handling, target)
        else:
            instance = unit.instances[target.refs[0]]
            instance.start(target.blank, row)
            handling.run_saga(instance, target.handler, message, context, is_new=True)
    elif status == "new" and not mark.ignore and not row.held:
        _hold(handling, target)
    else:
        _not_found(handling, target, instance, message, context)


def _instance(unit: Unit, target: Target) -> Instance:
    """The key's instance, under whichever of the saga's names it was stored."""
    found = [unit.instances[ref] for ref in target.refs]
    if len(found) == 1:
        return found[0]
    order = ("live", "aborting", "completed", "new")
    return min(found, key=lambda each: order.index(each.row.status))


def _hold(handling: Handling, target: Target) -> None:
    unit, row = handling.unit, handling.row
    share = MessageRow(row.message_id, "share", row.type, row.body, row.headers, row.meta)
    share.saga_type, share.key = target.refs[0]
    share.ordered_at = row.ordered_at
    wait = unit.runtime.settings.early_wait
    # A start message waits out an abort however long that takes, so it must not spin.
    least = 1 if target.handler.mark.role == "starts" else 0
    share.available_at = unit.now + timedelta(seconds=max(wait, least))
    share.held = share.routed = True
    unit.mail.add(share)


def _waited_in_vain(unit: Unit, target: Target, message: Message) -> str | None:
    definition = target.definition
    if (
        _instance(unit, target).row.status != "new"
        or target.handler.mark.role == "starts"
        or definition.not_found_handler_for(type(message))
    ):
        return None
    return (
        f"{type(message).__name__} waited {unit.runtime.settings.early_wait:g} s "
        f"(sagas_early_wait) for {definition.name} {target.refs[0].key!r}, which did not start. "
        'Retry it once the saga has started, or use @handles(if_missing="ignore").'
    )


def _not_found(
    handling: Handling, target: Target, instance: Instance, message: Message, context: Context
) -> None:
    handler = target.definition.not_found_handler_for(type(message))
    if handler is None:
        _drop(handling, instance)
    else:
        handling.run_function(handler.function, target.definition.cls, message, context)
        _count(handling, instance)


def _drop(handling: Handling, instance: Instance) -> None:
    row, saga = handling.row, instance.row
    logger.info(
        "%s %s is dropped: it has no live %s %r.",
        row.type,
        row.message_id,
        saga.saga_type,
        saga.key,
        extra={"saga": saga.saga_type, "key": saga.key, "message_id": row.message_id},
    )
    _count(handling, instance)


def _count(handling: Handling, instance: Instance) -> None:
    row = handling.row
    late = instance.row.status != "new" or row.saga_id is not None
    change = instance.change(
        "late" if late else "ignored", type=row.type, message_id=row.message_id
    )
    change.saga_id = row.saga_id or change.saga_id
    handling.unit.record(change)
