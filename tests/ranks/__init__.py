"""Tests that run functions on pools of ranks. The folders are those of the package."""
