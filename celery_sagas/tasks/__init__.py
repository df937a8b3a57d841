"""Publishing tasks and following them to their end: leases, losses and limits."""
