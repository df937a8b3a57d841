# Here rather than in tests/, because the examples' tests use the same fixtures.
pytest_plugins = ["tests.support.fixtures", "tests.support.tiers", "pytester"]
