"""Everything that talks to the broker: publishing, the satellite and wire formats."""
