"""What a workflow has awaited, read from its record without its code."""
