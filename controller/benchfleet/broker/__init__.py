"""nats-server itself: its program, configuration, roles, certificates and store, and the folder of a fleet."""
