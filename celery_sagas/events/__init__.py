"""Finding, showing and pruning events.

``api.events`` has the model, ``core.journal`` makes a saga's events, and ``store.events`` writes
them in the engine's commit.
"""
