"""The checks of `benchfleet doctor`. They only look, and never start or change anything."""
