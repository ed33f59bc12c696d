"""The agent: reports a host's GPUs, runs attempts and ships their logs."""
