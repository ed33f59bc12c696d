"""The keeper: a small process that runs attempts, so that they outlive the agent.

It uses only the standard library, and imports all of it at start: an upgrade may replace these files under it.
"""
