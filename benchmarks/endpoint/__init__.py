"""How true and how fast `benchfleet endpoint` is."""
