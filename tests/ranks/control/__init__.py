"""Waiting for other ranks, and noticing failures and deadlocks."""
