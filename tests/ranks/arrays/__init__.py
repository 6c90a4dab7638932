"""Tensors and arrays on their way through a collective or a message."""
