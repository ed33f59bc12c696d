"""The program that `add` and `remove` run on a host. It is sent as text, so it imports only what `session` sends."""
