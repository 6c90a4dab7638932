"""Tests of the parallel vector environments, with real workers."""
