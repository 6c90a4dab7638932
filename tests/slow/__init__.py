"""The packaging, the examples, the benchmarks and the docs."""
