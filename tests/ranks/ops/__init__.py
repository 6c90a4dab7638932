"""The public collectives and point-to-point calls."""
