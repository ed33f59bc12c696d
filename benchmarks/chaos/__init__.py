"""A sweep under random kills, freezes and partitions, checked against a ledger that the jobs write themselves."""
