"""Finding the untaken messages that format 2 kept inside a workflow's record.

A replay moves them to the mailbox. This finds them without the code, for a workflow that is ended
before it has had one.
"""

from celery_sagas.api import codec
from celery_sagas.api.ids import new_id
from celery_sagas.api.workflow import record_in
from celery_sagas.engine.draft import Draft
from celery_sagas.engine.meta import MessageMeta
from celery_sagas.engine.rows import Address, MailRow
from celery_sagas.messages.mailbox import Mailbox
from celery_sagas.steps.reading import Reading
from celery_sagas.steps.record import turns_of


def move_to_mailbox(draft: Draft, address: Address) -> None:
    saga = draft.sagas[address]
    state = record_in(saga.state)
    # Once it has used its mailbox, they have been moved.
    if state is None or state.flow_messages or saga.meta.mail:
        return
    untaken = Reading(draft.setup.registry, turns_of(draft, address)).early
    mailbox = Mailbox(draft, address)
    for position, (name, text, back) in enumerate(untaken, 1):
        body = codec.as_bytes(text)
        meta = MessageMeta.load(back)
        mailbox.put(MailRow(*address, position, new_id(), name, body, {}, meta, draft.now))
