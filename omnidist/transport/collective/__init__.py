"""Carries collectives on shared memory, gloo or NCCL. All but NCCL implement `Transport`."""
