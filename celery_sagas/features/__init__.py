"""Each feature's rules in one place: timeouts, calls, order, the inbox and the outbox."""
