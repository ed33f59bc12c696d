"""Run benchmarks on GPU hosts."""
