"""A fleet of simulated nodes against a real controller and a real nats-server."""
