"""What the benchmarks share: timing, reports, the timed cases, and the alternatives to omnidist."""
