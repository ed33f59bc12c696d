"""The dashboard: a read-only page on the loopback, and what it shows."""
