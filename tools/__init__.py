"""Real servers for the tests, the demo and the benchmarks. Not installed with the library."""
