"""Long random runs (soak, chaos, fuzz), the C harnesses, and mpi4py's own test suite."""
