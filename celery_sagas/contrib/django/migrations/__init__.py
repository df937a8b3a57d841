"""One migration for each revision of the saga tables, so that Django knows when one is due."""
