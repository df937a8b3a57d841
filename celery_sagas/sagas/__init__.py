"""Running a saga: how it starts, which handler takes an input, and how it ends."""
