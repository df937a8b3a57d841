"""Messages that must wait: behind older ones, in a mailbox, or for a failed workflow."""
