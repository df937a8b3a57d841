"""Three bugs, patched into a run's own processes to show that the checker catches them."""

from celery_sagas.api.ids import new_id
from celery_sagas.core.draft import Draft
from celery_sagas.core.effects import Publish
from celery_sagas.core.rows import SagaRow
from celery_sagas.store.messages import Messages
from celery_sagas.store.sagas import SagaRows
from chaos import faults
from chaos.campaign import Plan


def no_deduplication() -> None:
    Messages.unseen = lambda self, times: set(times)


def publish_before_commit() -> None:
    add = Draft.add

    def publish_at_once(self, effect):
        if isinstance(effect, Publish):
            self.setup.publisher.publish(effect.row)
        else:
            add(self, effect)

    Draft.add = publish_at_once


def no_saga_lock() -> None:
    def read(self, refs):
        found = {(row.saga_type, row.key): row for row in self.read(refs)}
        return [found.get(ref) or SagaRow(*ref, new_id()) for ref in refs]

    SagaRows.lock = read


# Each bug, and the kind of finding that it must cause.
BUGS = {
    "no_deduplication": "doubled",
    "publish_before_commit": "uncommitted",
    "no_saga_lock": "overlapping",
}


def plan(bug: str | None, seed: int = 1) -> Plan:
    """A short run. It wipes no broker, which would excuse lost tasks."""
    return Plan(
        seed,
        deposits=1500,
        faults=2,
        kinds=(faults.kill_child_in_handler, faults.cut_database),
        rate=600,
        longest_term=1,
        longest_fault=0.3,
        patience=2,
        patch=bug and f"{__name__}:{bug}",
    )
