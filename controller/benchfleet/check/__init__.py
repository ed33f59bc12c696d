"""`benchfleet check`: which jobs test the hardware, and what their results amount to. The client runs them."""
