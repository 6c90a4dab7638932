"""Implements the public calls: collectives, gradient averaging, replicas, messages and `split`."""
