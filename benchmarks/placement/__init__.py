"""How well, and how quickly, GPUs are chosen. Run `python -m benchmarks.placement`."""
