"""Turns tensors, arrays and modules into the buffers that transports move."""
