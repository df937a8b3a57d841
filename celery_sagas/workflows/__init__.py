"""Running a workflow: its coroutine, its record, and its replay."""
