"""The benchmark behind `ridgeline bench`. docs/benchmarking.md gives its method and says how to add a case."""
