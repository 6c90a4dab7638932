"""Saving and loading checkpoints on several ranks."""
