"""The little of JetStream that the controller and clients use, over plain NATS requests."""
