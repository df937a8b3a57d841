"""Scheduled tasks: finding them, and moving or cancelling one."""
