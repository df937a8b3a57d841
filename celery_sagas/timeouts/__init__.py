"""Timeouts: finding them, and changing one or many from outside their sagas."""
