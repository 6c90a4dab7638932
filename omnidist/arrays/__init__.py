"""Turns tensors and modules into the buffers that transports move."""
