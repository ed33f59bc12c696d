"""One module a command, each with `EXAMPLES`, `add_arguments(parser)` and `main(args)`."""
