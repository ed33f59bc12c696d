"""Reading `--dataset`: traces, conversations and prompts."""
