"""Django sends ``post_migrate``, which creates the saga tables, only to apps with this module."""
