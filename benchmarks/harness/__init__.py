"""What the benchmarks share: timing, reports, the timed cases, and the code of omnidist's peers."""
