"""Timeouts: their rows, how they change, and how operators find and change them."""
