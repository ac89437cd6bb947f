"""Benchmarks. Each module runs alone, with `python -m benchmarks.NAME`; `python -m benchmarks` runs them all."""
