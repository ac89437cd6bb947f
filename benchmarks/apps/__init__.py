"""Applications that the benchmarks run in real servers and workers."""
