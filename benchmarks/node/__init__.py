"""One node: benchfleet beside HyperQueue and beside no scheduler at all."""
