"""A parser for each tool. Every module here is loaded, and names its class `PARSER`."""
