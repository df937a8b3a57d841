from celery_sagas.engine.experience import Experience


def test_claims_shrink_after_a_collision_and_grow_back_while_there_is_none():
    experience = Experience()
    experience.learn(100, 0.001)
    assert experience.claim_size(100) == 100

    experience.collided(100)
    assert experience.claim_size(100) == 33

    for _ in range(1000):
        experience.learn(33, 0.001)
    assert experience.claim_size(100) == 100


def test_repeated_collisions_leave_claims_of_one():
    experience = Experience()
    experience.learn(100, 0.001)
    for size in (100, 33, 11, 3, 2):
        experience.collided(size)
    assert experience.claim_size(100) == 1
