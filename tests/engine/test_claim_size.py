from celery_sagas.worker.pace import Pace


def test_claims_shrink_after_a_collision_and_grow_back_while_there_is_none():
    pace = Pace()
    pace.learn(100, 0.001)
    assert pace.claim_size(100) == 100

    pace.collided(100)
    assert pace.claim_size(100) == 33

    for _ in range(1000):
        pace.learn(33, 0.001)
    assert pace.claim_size(100) == 100


def test_repeated_collisions_leave_claims_of_one():
    pace = Pace()
    pace.learn(100, 0.001)
    for size in (100, 33, 11, 3, 2):
        pace.collided(size)
    assert pace.claim_size(100) == 1
