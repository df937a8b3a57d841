import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from celery_sagas.features import order
from celery_sagas.store.messages import Messages
from celery_sagas.store.upkeep import Upkeep
from tests.model_based.scripts import SEEDED, Player, scripts
from tests.model_based.systems import Worker


def check_against_model(database, **options):
    @settings(SEEDED, **options)
    @given(scripts(lose_wake_ups=True), st.booleans())
    def agrees_after_each_step(script, ordered):
        worker = Worker(database, ordered)
        player = Player(worker)

        def compare():
            assert worker.snapshot() == player.model.snapshot()

        player.play(script, compare)

    agrees_after_each_step()


def test_the_engine_does_what_the_model_says(migrated):
    check_against_model(migrated("sqlite://"), max_examples=30)


def test_it_does_so_on_mariadb_too(mysql_url, migrated):
    check_against_model(migrated(mysql_url), max_examples=4)


def blind_to_ready_rows(self, floor, survey=Upkeep.survey):
    return survey(self, floor)._replace(message=None)


def blind_to_order(subject, found, verdict, judge=order._judge):
    return judge(subject, found, verdict) if subject.is_timed else None


def blind_to_lookups(self, subject, addresses_of=order._Search.addresses_of):
    return subject.addresses if subject.is_timed else addresses_of(self, subject)


@pytest.mark.parametrize(
    ("owner", "name", "bug"),
    [
        (Messages, "unseen", lambda _, times: set(times)),
        (order, "check", lambda *_, **__: order.Verdict()),
        (Upkeep, "survey", blind_to_ready_rows),
        (order, "_judge", blind_to_order),
        (order._Search, "addresses_of", blind_to_lookups),
    ],
    ids=["no deduplication", "timeouts overtake", "lost wake-ups stay lost", "ordered messages overtake", "timeouts overtake by lookup"],
)
def test_the_model_catches_a_planted_bug(migrated, monkeypatch, owner, name, bug):
    monkeypatch.setattr(owner, name, bug)

    with pytest.raises(AssertionError):
        check_against_model(
            migrated("sqlite://"),
            max_examples=30,
            phases=[Phase.generate],
            report_multiple_bugs=False,
        )
