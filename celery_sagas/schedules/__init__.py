"""Tasks that wait for a time or a cron rule, and how operators find and move them."""
