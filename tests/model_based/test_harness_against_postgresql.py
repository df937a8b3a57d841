from hypothesis import given, settings
from hypothesis import strategies as st

from tests.model_based.scripts import SEEDED, Player, scripts
from tests.model_based.systems import InHarness, Worker


def test_the_harness_and_a_batching_worker_on_postgresql_end_alike(postgresql_url, migrated):
    database = migrated(postgresql_url)

    @settings(SEEDED, max_examples=15)
    @given(scripts(lose_wake_ups=False), st.booleans())
    def end_alike(script, ordered):
        virtual, worker = InHarness(ordered), Worker(database, ordered)
        with virtual.harness:
            player = Player(virtual, worker)

            player.play(script)

            assert virtual.snapshot() == worker.snapshot() == player.model.snapshot()

    end_alike()
