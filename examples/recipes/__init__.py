"""Short, complete answers to common needs. `docs/recipes.md` explains each."""
