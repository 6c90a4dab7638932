"""Provides what all calls share: set-up and clean-up, signatures, mismatch errors and pickling."""
