"""Adapts omnidist to other libraries: mpi4py, Stable-Baselines3, Spinning Up, DDP, Lightning."""
