"""The longer steps of migration 0004, which makes format 3.

They name tables and columns as these were then, and so import nothing that a later format changes.
"""
