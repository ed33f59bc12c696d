"""Deleting jobs for good: working out what goes, and erasing it from the broker, the index and the nodes."""
