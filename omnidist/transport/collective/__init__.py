"""The transports of collectives. `base.Transport` is their interface."""
