"""A discount for accounts that ordered a lot in the last 30 days."""
