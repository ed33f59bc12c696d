"""Setting a cluster up: the private local one, a secured fleet, nats-server itself, and the checks on them."""
