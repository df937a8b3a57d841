"""The event log: writing, finding, showing and pruning. ``engine.journal`` makes the events."""
