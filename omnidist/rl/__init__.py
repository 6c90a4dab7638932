"""This package holds the helpers for RL training loops. `omnidist` exports their public names."""
