"""Deals with this machine: its CPUs, devices, processes and signals, and the user's settings."""
