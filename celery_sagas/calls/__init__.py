"""Calls and followed tasks: finding them, and settling one by hand."""
