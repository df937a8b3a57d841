import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from celery_sagas.messages import order
from celery_sagas.store.messages import Messages
from celery_sagas.store.order import Order
from celery_sagas.worker.upkeep import Upkeep
from tests.model_based.scripts import SEEDED, Player, scripts
from tests.model_based.systems import Worker


def check_against_model(database, ordered=(False, True), **options):
    @settings(SEEDED, **options)
    @given(scripts(lose_wake_ups=True), st.sampled_from(ordered))
    def agrees_after_each_step(script, ordered):
        worker = Worker(database, ordered)
        player = Player(worker)

        def compare():
            assert worker.snapshot() == player.model.snapshot()

        player.play(script, compare)

    agrees_after_each_step()


def test_the_engine_does_what_the_model_says(migrated):
    check_against_model(migrated("sqlite://"), max_examples=30, phases=[Phase.generate])


def test_it_does_so_on_mariadb_too(mysql_url, migrated):
    check_against_model(migrated(mysql_url), max_examples=4)


def blind_to_ready_rows(self, floor, survey=Upkeep.survey):
    return survey(self, floor)._replace(message=None)


def blind_to_order(subject, found, verdict, judge=order._judge):
    return judge(subject, found, verdict) if subject.is_timed else None


def forgets_found_sagas(self, routes, record=Order.record):
    record(self, [(row, addresses and list(addresses)[:1]) for row, addresses in routes])


BUGS = {
    "no deduplication": [(Messages, "unseen", lambda _, times: set(times))],
    "timeouts overtake": [(order, "check", lambda *_, **__: order.Verdict())],
    "lost wake-ups stay lost": [(Upkeep, "survey", blind_to_ready_rows)],
    "ordered messages overtake": [(order, "_judge", blind_to_order)],
    # A timeout has two ways to find a message that goes by lookup.
    "timeouts overtake by lookup": [
        (Order, "record", forgets_found_sagas),
        (order._Search, "addresses_of", lambda _, subject: subject.addresses),
    ],
}


@pytest.mark.parametrize("bug", BUGS)
def test_the_model_catches_a_planted_bug(migrated, monkeypatch, bug):
    for patch in BUGS[bug]:
        monkeypatch.setattr(*patch)

    with pytest.raises(AssertionError):
        check_against_model(
            migrated("sqlite://"),
            ordered=["ordered" in bug],
            max_examples=30,
            phases=[Phase.generate],
            report_multiple_bugs=False,
        )
