"""Starting a workflow like a task, and following its run."""
