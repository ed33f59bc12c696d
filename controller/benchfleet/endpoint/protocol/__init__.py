"""Speaking to the server, and timing its answers."""
