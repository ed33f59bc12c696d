"""`add` and `remove`: bringing hosts into a cluster over ssh, and taking nodes out."""
