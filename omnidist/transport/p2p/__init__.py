"""Moves messages from one rank to one other: through shared memory, or over ZeroMQ."""
