"""Sharing a transaction with users' code: a caller's with us, and ours with a handler."""
