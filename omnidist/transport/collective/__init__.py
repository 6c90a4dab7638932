"""Carries collectives on shared memory, gloo or NCCL. `base.Transport` is the CPU's interface."""
