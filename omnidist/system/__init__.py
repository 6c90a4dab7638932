"""This machine: its CPUs, devices, processes and signals, and the user's settings."""
