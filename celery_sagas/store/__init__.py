"""Connections, dialects and tables, and the statements of the engine's own rows."""
