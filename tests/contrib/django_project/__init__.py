"""A Django project. Settings are global, so its cases run in processes of their own."""
