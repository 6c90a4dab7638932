"""The helpers for reinforcement learning."""
