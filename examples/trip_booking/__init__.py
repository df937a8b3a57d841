"""A trip whose bookings are undone, newest first, if it is cancelled or one of them fails."""
