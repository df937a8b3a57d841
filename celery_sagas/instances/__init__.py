"""Saga instances: finding them, and pausing, repairing or ending them from outside."""
