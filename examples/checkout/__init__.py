"""A checkout whose steps are undone if it cannot finish, beside the same workflow in DBOS."""
