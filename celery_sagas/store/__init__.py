"""The tables and every SQL statement. Differences between databases end here."""
