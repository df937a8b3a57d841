"""An alert for each invoice that is not paid in time."""
