"""Calls: starting them, their outcomes and undos, and how operators settle them."""
