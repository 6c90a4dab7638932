"""Compatibility with other libraries, and with earlier releases of omnidist."""
