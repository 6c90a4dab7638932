"""Shared memory, ZeroMQ and NCCL, and their limits and faults."""
