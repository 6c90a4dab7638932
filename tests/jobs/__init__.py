"""Tests that start whole jobs from scripts, as a user would."""
