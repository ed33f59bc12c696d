"""Choosing the levels, and sending their requests."""
