"""The script that `show --script` prints. The node writes it, with the planner that planned the attempt."""
