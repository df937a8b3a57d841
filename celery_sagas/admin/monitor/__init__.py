"""The monitor: its database, its consumer of reports and its pages."""
