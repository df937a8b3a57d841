"""What operators ask: lists, counts and totals. Nothing here locks or writes."""
