"""Each workload takes a Bench and returns its figures. Rates are messages per second."""
