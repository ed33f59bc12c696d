"""Saving a cluster's streams in one file, and filling an empty cluster from it."""
