"""What every call does: the check that all ranks make the same call."""
