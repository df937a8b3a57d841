"""Tools for testing sagas. Import lazily here: pytest loads this package in every suite."""
