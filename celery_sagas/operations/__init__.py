"""What every kind of thing that operators list and change has in common."""
