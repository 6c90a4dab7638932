"""Saves and loads one checkpoint file for a whole group. Start with `api.py`."""
